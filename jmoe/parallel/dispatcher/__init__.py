"""Expert parallelism: how tokens reach the devices that hold their experts."""
