"""The fields of NetCDF files, and what xarray does not check in them."""

from typing import Any

from streamsvd.errors import InputError, StoreError
from streamsvd.readers.arrays.fields import NUMBERS_ONLY, choose_field, import_xarray
from streamsvd.runtime.cluster import require_visible
from streamsvd.runtime.location import Location
from streamsvd.runtime.scheduler import current_plan

# What NetCDF puts in a cell that was never written, and xarray leaves there. Bytes and unsigned
# integers are left out, since real data often reaches the end of their range.
_NEVER_WRITTEN = {
    "float32": 9.969209968386869e36,
    "float64": 9.969209968386869e36,
    "int16": -32767,
    "int32": -2147483647,
    "int64": -9223372036854775806,
}


def open_netcdf_field(location: Location, key: str | None) -> Any:
    """A `DataArray` of the numbers as stored, whose attributes say how to unpack them."""
    xarray = import_xarray(location)
    group, _, name = (key or "").rpartition("/")
    signature = location.read(0, 4)[:4]
    is_classic = signature.startswith(b"CDF")
    require_visible(location, "the NetCDF file")
    source: Any = location.path
    engine = None
    if not location.is_local:  # the NetCDF library takes no streams
        source, engine = location.open(), "scipy" if is_classic else "h5netcdf"
        if is_classic:
            current_plan().require_locally(location.size(), f"Loading {location}")
    options = {"engine": engine, "group": group or None, "cache": False, "mask_and_scale": False}
    try:
        dataset = xarray.open_dataset(source, **options, **NUMBERS_ONLY)
    except (OSError, ValueError, KeyError, IndexError) as error:
        cause = str(error).replace(location.url, str(location)).partition("\n")[0]
        raise StoreError(f"{location} cannot be read as NetCDF: {cause}") from None
    if is_classic and location.is_local and not _is_whole(location, signature, dataset.nbytes):
        raise InputError(f"{location} is cut short: it ends before its last values.")
    field = choose_field(dataset, name or None, location)
    if field.dtype.name in _NEVER_WRITTEN and not {"_FillValue", "_Unsigned"} & set(field.attrs):
        return field.assign_attrs(_FillValue=field.dtype.type(_NEVER_WRITTEN[field.dtype.name]))
    return field


def _is_whole(file: Location, signature: bytes, data_bytes: int) -> bool:
    """The NetCDF library reads what a classic file lacks as zeros. SciPy's reader refuses it."""
    import scipy.io

    if signature == b"CDF\x05":  # which SciPy cannot read
        return file.size() >= data_bytes
    try:
        with scipy.io.netcdf_file(file.path, mmap=True):  # which reads only the header
            return True
    except (ValueError, IndexError):
        return False
