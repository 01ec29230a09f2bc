/* A stand-in for libcuda.so.1, with the behaviour that cuda.h documents and no GPU. Its memory is
 * addresses that the processor cannot touch, and its dma-bufs are memfds. It serves one thread at a time. */
#define _GNU_SOURCE
#include <cuda.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum kind { FREE, PLAIN, MANAGED, POOLED, RESERVED, MAPPED };
enum { MOST = 256, PAGE = 4096 };
static const size_t ARENA = (size_t)1 << 36, GRANULE = 2 << 20;

static struct allocation {
    enum kind kind;
    CUdeviceptr start;
    size_t size;
    unsigned long long id, block;
    int synchronises;
} all[MOST];
static CUdeviceptr arena;
static unsigned long long last_id;
static char primary;
static _Thread_local CUcontext current, below;

static struct allocation *find(CUdeviceptr address, int reservation)
{
    for (struct allocation *it = all; it < all + MOST; it++)
        if (it->kind && (it->kind == RESERVED) == reservation && address - it->start < it->size)
            return it;
    return NULL;
}

static CUresult add(enum kind kind, CUdeviceptr start, size_t size, unsigned long long block)
{
    struct allocation *it = all;
    while (it->kind)
        it++;
    *it = (struct allocation){kind, start, size, ++last_id, block, 0};
    return CUDA_SUCCESS;
}

/* The lowest addresses that are free, so that they are reused at once. */
static CUresult allocate(enum kind kind, CUdeviceptr *out, size_t size)
{
    size_t align = size < GRANULE ? 512 : GRANULE;
    *out = arena;
    for (struct allocation *it = all; it < all + MOST; it++)
        if (it->kind && it->start < *out + size && *out < it->start + it->size)
            *out = (it->start + it->size + align - 1) / align * align, it = all - 1;
    return add(kind, *out, size, 0);
}

static CUresult release(CUdeviceptr address, int reservation)
{
    struct allocation *it = find(address, reservation);
    return it ? it->kind = FREE, CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuInit(unsigned flags)
{
    arena = (CUdeviceptr)mmap(NULL, ARENA, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    arena = (arena + GRANULE - 1) / GRANULE * GRANULE;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice device) { return *out = (CUcontext)&primary, 0; }
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) { return *active = 1, 0; }
CUresult cuCtxPushCurrent(CUcontext context) { return below = current, current = context, 0; }
CUresult cuCtxPopCurrent(CUcontext *out) { return *out = current, current = below, 0; }
CUresult cuCtxGetCurrent(CUcontext *out) { return *out = current, 0; }
CUresult cuCtxSynchronize(void) { return CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int *out, CUdevice_attribute attribute, CUdevice device)
{
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID: return *out = 0, 0;
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID: return *out = 0x13, 0;
    case CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID: return *out = 2, 0;
    default: return *out = attribute != CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED || !getenv("TEST_NO_DMABUF"), 0;
    }
}

CUresult cuMemAlloc(CUdeviceptr *out, size_t size) { return allocate(PLAIN, out, size); }
CUresult cuMemAllocManaged(CUdeviceptr *out, size_t size, unsigned flags) { return allocate(MANAGED, out, size); }
CUresult cuMemAllocAsync(CUdeviceptr *out, size_t size, CUstream stream) { return allocate(POOLED, out, size); }
CUresult cuMemFree(CUdeviceptr address) { return release(address, 0); }
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) { return release(address, 0); }
CUresult cuMemUnmap(CUdeviceptr address, size_t size) { return release(address, 0); }
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { return CUDA_SUCCESS; }
CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *how, size_t count) { return 0; }

CUresult cuMemAddressReserve(CUdeviceptr *out, size_t size, size_t align, CUdeviceptr hint, unsigned long long flags)
{
    return allocate(RESERVED, out, size);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *out, size_t size, const CUmemAllocationProp *how,
                     unsigned long long flags)
{
    return *out = ++last_id, CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags)
{
    return add(MAPPED, address, size, handle);
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *out, void *address)
{
    struct allocation *it = find((CUdeviceptr)address, 0);
    return it && it->kind == MAPPED ? *out = it->block, CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuPointerGetAttribute(void *out, CUpointer_attribute attribute, CUdeviceptr address)
{
    struct allocation *it = find(address, 0), *range = find(address, 1);
    if (!it)
        return arena ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_NOT_INITIALIZED;
    range = range ? range : it;
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT: return *(void **)out = it->kind <= MANAGED ? &primary : NULL, 0;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: return *(CUmemorytype *)out = CU_MEMORYTYPE_DEVICE, 0;
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS: return *(unsigned *)out = it->synchronises, 0;
    /* The worst that the documentation allows: a reservation keeps its id when it is mapped again. */
    case CU_POINTER_ATTRIBUTE_BUFFER_ID: return *(unsigned long long *)out = range->id, 0;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: return *(unsigned *)out = it->kind == MANAGED, 0;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: return *(int *)out = 0, 0;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: return *(CUdeviceptr *)out = range->start, 0;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: return *(size_t *)out = range->size, 0;
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE: return *(void **)out = it->kind == POOLED ? all : NULL, 0;
    case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR: return *(CUdeviceptr *)out = it->start, 0;
    case CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID: return *(unsigned long long *)out = it->block, 0;
    default: return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **out, CUdeviceptr address)
{
    for (unsigned index = 0; index < count; index++)
        cuPointerGetAttribute(out[index], attributes[index], address);
    return arena ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute attribute, CUdeviceptr address)
{
    struct allocation *it = find(address, 0);
    if (!it || it->kind != PLAIN || attribute != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS)
        return CUDA_ERROR_NOT_SUPPORTED;
    return it->synchronises = *(const int *)value, CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr *start, size_t *size, CUdeviceptr address)
{
    struct allocation *it = find(address, 0);
    if (!current || !it)
        return current ? CUDA_ERROR_NOT_FOUND : CUDA_ERROR_INVALID_CONTEXT;
    return *start = it->start, *size = it->size, CUDA_SUCCESS;
}

CUresult cuMemGetHandleForAddressRange(void *out, CUdeviceptr address, size_t size, CUmemRangeHandleType type,
                                       unsigned long long flags)
{
    struct allocation *it = find(address + PAGE - 1, 0);
    if (!current)
        return CUDA_ERROR_INVALID_CONTEXT;
    if (address % PAGE || size % PAGE || type != CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD || flags)
        return CUDA_ERROR_INVALID_VALUE;
    if (getenv("TEST_NO_DMABUF") || (it && it->kind == POOLED))
        return CUDA_ERROR_NOT_SUPPORTED;
    *(int *)out = memfd_create("dmabuf", MFD_CLOEXEC);
    return ftruncate(*(int *)out, (off_t)size) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}
