"""These tests need the memory and the concurrency of a real Hopper GPU."""

from tests.conftest import ON_HOPPER

collect_ignore_glob = [] if ON_HOPPER else ["test_*.py"]
