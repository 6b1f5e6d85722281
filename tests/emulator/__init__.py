"""A PTX interpreter behind a stand-in CUDA driver, so that the real runtime can launch the real kernels with no GPU.

`parser` reads PTX, `program` and `instructions` decode it into closures, and `scheduler` runs those over `memory`.
`library` poses as libcuda and forwards to `driver` and `launching`, which keep their state in `device` and `streams`.

It cannot see: speed; anything that ptxas does, such as fusing a plain mul and add; the error of approximate
instructions and the rounding inside tensor cores; races within a warp, or within a block through global memory;
overruns that stay inside one allocation; the host reading a copy's result before waiting for it; reused addresses.
"""

_device = None


def install(capability=(9, 0)):
    """Makes the emulator this process's CUDA driver and returns its device. Later calls return that device as it is."""
    global _device
    if _device is None:
        # Imported here so that importing the package costs nothing where a real GPU is used.
        from . import device, driver, launching, library  # noqa: F401

        created = device.Device(capability)
        library.load(driver.callbacks(created))
        _device = created
    return _device
