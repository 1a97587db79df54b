"""The CUDA driver: devices, memory, modules and launches. No other module calls it."""

import contextlib
import ctypes
import functools
import struct
import threading
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver as cu

from numbafp4.runtime.kernel import TENSOR_MAP_BYTES, Kernel, Pointer, TensorMap
from numbafp4.runtime.queue import out_of_memory

# This handle means another stream in each thread.
PER_THREAD_STREAM = 2

_SUCCESS = cu.CUresult.CUDA_SUCCESS
_SLOTS = {"int32": "i4x", "int64": "q", "float32": "f4x", "float64": "d"}
_TENSOR_ITEMS = cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16
_TENSOR_LAYOUT = (
    cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
    cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
    cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
    cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
)
# Freed temporaries up to this size stay with the library, since mapping memory anew takes milliseconds.
_POOL_KEEPS_BYTES = 256 << 20


def _call(result: tuple) -> Any:
    if result[0] == _SUCCESS:
        return result[-1]
    if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("the GPU is out of memory")
    description = cu.cuGetErrorString(result[0])[1] or b"unknown error"
    raise RuntimeError(f"CUDA driver error {result[0].name}: {description.decode()}")


def device_count() -> int:
    """Raises RuntimeError where there is no driver."""
    _call(cu.cuInit(0))
    return _call(cu.cuDeviceGetCount())


def version() -> str:
    major, rest = divmod(_call(cu.cuDriverGetVersion()), 1000)
    return f"{major}.{rest // 10}"


def current_device() -> int | None:
    """The GPU that this thread last selected, through any library."""
    status, device = cu.cuCtxGetDevice()
    return int(device) if status == _SUCCESS else None


def device_holding(pointer: int) -> int:
    ordinal = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(_call(cu.cuPointerGetAttribute(ordinal, pointer)))


@contextlib.contextmanager
def outside_capture() -> Iterator[None]:
    """While any stream is captured, waiting and creating pools are forbidden unless the thread opts out."""
    mode = _call(cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        yield
    finally:
        _call(cu.cuThreadExchangeStreamCaptureMode(mode))


@contextlib.contextmanager
def own_stream() -> Iterator[int]:
    stream = _call(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
    try:
        yield int(stream)
    finally:
        _call(cu.cuStreamDestroy(stream))


class Context:
    """A GPU's primary context, which PyTorch, CuPy, JAX and Numba share. Use it between enter and leave."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._device = _call(cu.cuDeviceGet(ordinal))
        self._handle = _call(cu.cuDevicePrimaryCtxRetain(self._device))
        self._address = int(self._handle)
        self.name = _call(cu.cuDeviceGetName(128, self._device)).split(b"\0")[0].decode()

    def attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return _call(cu.cuDeviceGetAttribute(attribute, self._device))

    def enter(self) -> bool:
        """Make this the thread's context; True if that displaced another, which `leave` restores."""
        current = int(cu.cuCtxGetCurrent()[1])
        if current == self._address:
            return False
        _call(cu.cuCtxPushCurrent(self._handle) if current else cu.cuCtxSetCurrent(self._handle))
        return bool(current)

    def leave(self) -> None:
        _call(cu.cuCtxPopCurrent())

    @functools.cached_property
    def _pool(self) -> Any:
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.ordinal
        threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        with outside_capture():
            pool = _call(cu.cuMemPoolCreate(properties))
            _call(cu.cuMemPoolSetAttribute(pool, threshold, cu.cuuint64_t(_POOL_KEEPS_BYTES)))
        return pool

    def bytes_in_use(self) -> int:
        """By temporaries."""
        return int(
            _call(
                cu.cuMemPoolGetAttribute(self._pool, cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT)
            )
        )

    def allocate(self, size: int, stream: int) -> int:
        """In stream order, so that it needs no synchronisation and can be captured in a graph."""
        try:
            return int(_call(cu.cuMemAllocFromPoolAsync(size, self._pool, stream)))
        except MemoryError:
            raise out_of_memory(self.ordinal, size) from None


def free(pointer: int, stream: int) -> None:
    _call(cu.cuMemFreeAsync(pointer, stream))


def copy(target: int, source: int, size: int, stream: int) -> None:
    """Between any two of the host and the GPUs."""
    _call(cu.cuMemcpyAsync(target, source, size, stream))


def allocate_pinned(size: int) -> int:
    return int(_call(cu.cuMemHostAlloc(size, cu.CU_MEMHOSTALLOC_PORTABLE)))


def is_pinned(address: int) -> bool:
    kind = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    return bool(_call(cu.cuPointerGetAttributes(1, [kind], address))[0])


def new_event() -> Any:
    return _call(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))


def record(event: Any, stream: int) -> None:
    _call(cu.cuEventRecord(event, stream))


def wait_for(event: Any) -> None:
    _call(cu.cuEventSynchronize(event))


def fill(pointer: int, byte: int, size: int, stream: int) -> None:
    _call(cu.cuMemsetD8Async(pointer, byte, size, stream))


def synchronize(stream: int) -> None:
    _call(cu.cuStreamSynchronize(stream))


def is_capturing(stream: int) -> bool:
    return _call(cu.cuStreamIsCapturing(stream)) != cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE


@functools.lru_cache(maxsize=1024)
def _tensor_map(pointer: int, rows: int, columns: int, pitch: int, box_rows: int) -> bytes:
    """Describe a matrix of 16-bit items, `pitch` bytes a row, copied in swizzled boxes 64 items wide."""
    u32, u64 = cu.cuuint32_t, cu.cuuint64_t
    sizes = ([u64(columns), u64(rows)], [u64(pitch)], [u32(64), u32(box_rows)], [u32(1), u32(1)])
    encoded = _call(cu.cuTensorMapEncodeTiled(_TENSOR_ITEMS, 2, pointer, *sizes, *_TENSOR_LAYOUT))
    return ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES)


def load_function(cubin: bytes, entry: str, shared_bytes: int) -> Any:
    function = _call(cu.cuModuleGetFunction(_call(cu.cuModuleLoadData(cubin)), entry.encode()))
    limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _call(cu.cuFuncSetAttribute(function, limit, shared_bytes))
    return function


class Launcher(threading.local):
    """A loaded kernel with a prebuilt argument buffer for each thread that launches it."""

    def __init__(self, function: Any, kernel: Kernel) -> None:
        self.function, wanted = function, kernel.launch_config
        parameters = (TensorMap,) * getattr(kernel, "takes_tensor_map", False) + kernel.parameters
        self.tensor_maps = [index for index, parameter in enumerate(parameters) if parameter is TensorMap]
        slots = [_struct_slot(parameter) for parameter in parameters]
        self.layout = struct.Struct("=" + "".join(slots))
        self.buffer = ctypes.create_string_buffer(self.layout.size)
        starts = [struct.calcsize("=" + "".join(slots[:i])) for i in range(len(slots))]
        self.slots = (ctypes.c_void_p * len(slots))(*[ctypes.addressof(self.buffer) + s for s in starts])

        self.config = config = cu.CUlaunchConfig()
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.blockDimX, config.sharedMemBytes = wanted.threads, wanted.shared_bytes
        if wanted.uses_pdl:
            overlap = cu.CUlaunchAttribute()
            overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1

    def launch(self, blocks: int, stream: int, arguments: list[Any]) -> None:
        for index in self.tensor_maps:
            arguments[index] = _tensor_map(*arguments[index])
        config = self.config
        config.gridDimX, config.hStream = blocks, stream
        self.layout.pack_into(self.buffer, 0, *arguments)
        _call(cu.cuLaunchKernelEx(config, self.function, ctypes.addressof(self.slots), 0))


def _struct_slot(parameter: Any) -> str:
    """Every slot is padded to eight bytes, which keeps them all aligned."""
    if parameter is TensorMap:
        return f"{TENSOR_MAP_BYTES}s"
    return "Q" if isinstance(parameter, Pointer) else _SLOTS[parameter.name]
