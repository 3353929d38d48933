"""XLA options for test programs, most of which run once on tiny arrays."""

from unittest import mock

from jax._src import compiler

# They change how XLA generates a program's machine code, and not the program.
FAST_COMPILE_OPTIONS = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
}

_get_compile_options = compiler.get_compile_options


def use_cpu_compile_options(options):
    """A context manager or decorator that compiles for a CPU with `options`. The innermost wins.

    `XLA_FLAGS` would also apply to the programs that are compiled for a GPU.
    """

    def get_compile_options(*, env_options_overrides, backend, **arguments):
        overrides = (options if backend.platform == "cpu" else {}) | (env_options_overrides or {})
        return _get_compile_options(env_options_overrides=overrides, backend=backend, **arguments)

    return mock.patch.object(compiler, "get_compile_options", get_compile_options)
