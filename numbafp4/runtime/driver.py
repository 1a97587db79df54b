"""The CUDA driver: devices, memory, modules and launches. No other module calls it."""

import array
import contextlib
import ctypes
import functools
import struct
from collections.abc import Callable, Iterator
from typing import Any

from cuda.bindings import driver as cu

from numbafp4.runtime.kernel import TENSOR_MAP_BYTES, Kernel, Pointer, TensorMap
from numbafp4.runtime.queue import out_of_memory
from numbafp4.runtime.recording import Symbol
from numbafp4.runtime.views import DeviceArray

# `step(stream, values)` queues a launch or a fill, with values for its symbols.
Step = Callable[[int, list[int]], None]

# This handle means another stream in each thread.
PER_THREAD_STREAM = 2

_SUCCESS = cu.CUresult.CUDA_SUCCESS
_SLOTS = {"int32": "i4x", "int64": "q", "float32": "f4x", "float64": "d"}
_TENSOR_ITEMS = cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16
_TENSOR_LAYOUTS = {
    size: (
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{size}B"),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    for size in (64, 128)
}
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
    """Raise RuntimeError where there is no driver."""
    _call(cu.cuInit(0))
    return _call(cu.cuDeviceGetCount())


def version() -> str:
    major, rest = divmod(_call(cu.cuDriverGetVersion()), 1000)
    return f"{major}.{rest // 10}"


def current_device() -> int | None:
    """Return the GPU that this thread last selected, through any library."""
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
        """Return the bytes that temporaries hold."""
        return int(
            _call(
                cu.cuMemPoolGetAttribute(self._pool, cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT)
            )
        )

    def allocate(self, size: int, stream: int) -> int:
        """Allocate in stream order, which needs no synchronisation and can be captured in a graph."""
        try:
            return int(_call(cu.cuMemAllocFromPoolAsync(size, self._pool, stream)))
        except MemoryError:
            raise out_of_memory(self.ordinal, size) from None


def free(pointer: int, stream: int) -> None:
    _call(cu.cuMemFreeAsync(pointer, stream))


def copy(target: int, source: int, size: int, stream: int) -> None:
    """Copy between any two of the host and the GPUs."""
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
def _tensor_map(pointer: int, matrix: tuple[int, ...]) -> bytes:
    """Encode a TensorMap, given its fields after the first."""
    (rows, columns, pitch, box_rows, box_bytes), u32, u64 = matrix, cu.cuuint32_t, cu.cuuint64_t
    sizes = ([u64(columns), u64(rows)], [u64(pitch)], [u32(box_bytes // 2), u32(box_rows)], [u32(1), u32(1)])
    encoded = _call(cu.cuTensorMapEncodeTiled(_TENSOR_ITEMS, 2, pointer, *sizes, *_TENSOR_LAYOUTS[box_bytes]))
    return ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES)


def prebuilt_fill(address: Any, byte: int, size: int) -> Step:
    index, offset = address.index, address.offset

    def step(stream: int, values: list[int]) -> None:
        _call(cu.cuMemsetD8Async(values[index] + offset, byte, size, stream))

    return step


class Function:
    """A loaded kernel, and how its arguments are laid out."""

    def __init__(self, cubin: bytes, entry: str, kernel: Kernel) -> None:
        self._handle = _call(cu.cuModuleGetFunction(_call(cu.cuModuleLoadData(cubin)), entry.encode()))
        self._wanted = kernel.launch_config
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call(cu.cuFuncSetAttribute(self._handle, limit, self._wanted.shared_bytes))
        parameters = kernel.parameters
        self._slots = [_struct_slot(parameter) for parameter in parameters]
        self._layout = struct.Struct("=" + "".join(self._slots))
        self._starts = [struct.calcsize("=" + "".join(self._slots[:i])) for i in range(len(parameters))]

    def _config(self, blocks: int, cluster: int) -> Any:
        config = cu.CUlaunchConfig()
        config.gridDimX, config.blockDimX = blocks, self._wanted.threads
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.sharedMemBytes = self._wanted.shared_bytes
        overlap, together = cu.CUlaunchAttribute(), cu.CUlaunchAttribute()
        overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        together.id, size = (
            cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
            together.value.clusterDim,
        )
        size.x, size.y, size.z = cluster, 1, 1
        if attributes := [overlap] * self._wanted.uses_pdl + [together] * (cluster > 1):
            config.attrs, config.numAttrs = attributes, len(attributes)
        return config

    def prebuilt_launch(self, blocks: int, cluster: int, arguments: tuple[Any, ...]) -> Step:
        """Pack the arguments now, but for the symbols among them. One thread at a time may use the step."""
        packed, holes, maps = [], [], []
        for argument, slot, start in zip(arguments, self._slots, self._starts, strict=True):
            value = argument.array if type(argument) is TensorMap else argument
            value = value.pointer if type(value) is DeviceArray else 0 if value is None else value
            if type(argument) is TensorMap and isinstance(value, Symbol):
                maps.append((slice(start, start + TENSOR_MAP_BYTES), value.index, value.offset, argument[1:]))
                value = b""
            elif type(argument) is TensorMap:
                value = _tensor_map(value, argument[1:])
            elif isinstance(value, Symbol):
                if slot not in ("q", "Q"):
                    raise TypeError("an address or a seed needs a parameter of 64 bits")
                holes.append((start // 8, value.index, value.offset))
                value = 0
            packed.append(value)
        buffer = bytearray(self._layout.pack(*packed))
        # The view also keeps the buffer from moving.
        words, first = memoryview(buffer).cast("q"), ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        pointers = array.array("Q", [first + start for start in self._starts])
        config, handle, last_stream = self._config(blocks, cluster), self._handle, 0

        def step(stream: int, values: list[int]) -> None:
            nonlocal last_stream
            for word, index, offset in holes:
                words[word] = values[index] + offset
            for place, index, offset, matrix in maps:
                buffer[place] = _tensor_map(values[index] + offset, matrix)
            if stream != last_stream:
                config.hStream = last_stream = stream
            if (status := cu.cuLaunchKernelEx(config, handle, pointers.buffer_info()[0], 0))[0]:
                _call(status)

        return step


def _struct_slot(parameter: Any) -> str:
    """Every slot is padded to eight bytes, which keeps them all aligned."""
    if parameter is TensorMap:
        return f"{TENSOR_MAP_BYTES}s"
    return "Q" if isinstance(parameter, Pointer) else _SLOTS[parameter.name]
