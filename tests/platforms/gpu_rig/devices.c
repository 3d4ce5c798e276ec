/* Simulated GPUs: what torch calls of the CUDA runtime and driver. Their memory is the host's.

   They run no kernels: kernels.py does torch's arithmetic. A function that is missing here falls
   through to NVIDIA's runtime, which finds no driver and returns an error. */
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "streams.h"

#define CAPACITY (16L << 30)
#define ALIGNMENT 512

/* Devices and contexts */

static _Thread_local int current;
static atomic_bool has_context[GPUS];

void make_context(void) { has_context[current] = true; }

cudaError_t cudaSetDevice(int device) {
    if (device < 0 || device >= GPUS) return cudaErrorInvalidDevice;
    current = device;
    make_context(); /* as since CUDA 12 */
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    *device = current;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = GPUS;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .name = "simulated", .major = 9, .pciBusID = 1 + device, .totalGlobalMem = CAPACITY};
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    *value = 0;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetLastError(void) { return cudaSuccess; }
cudaError_t cudaPeekAtLastError(void) { return cudaSuccess; }

/* The driver */

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    *active = has_context[device];
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = (CUcontext)&has_context[current];
    return CUDA_SUCCESS;
}

static CUresult unsupported(void) { return CUDA_ERROR_NOT_SUPPORTED; }

/* torch looks up many of the driver's functions at once, and calls few. */
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
    if (!(*function = dlsym(RTLD_DEFAULT, name))) *function = unsupported;
    if (status) *status = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

/* Memory. An address says what kind it is. None is reused, since torch caches what it is given. */

typedef struct {
    char *start;
    atomic_size_t used;
} Arena;

static Arena on_gpus, pinned;

__attribute__((constructor)) static void reserve_arenas(void) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    on_gpus.start = mmap(NULL, 2 * CAPACITY, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (on_gpus.start == MAP_FAILED) abort();
    pinned.start = on_gpus.start + CAPACITY;
}

static bool holds(Arena *arena, const void *address) {
    return arena->start <= (char *)address && (char *)address < arena->start + CAPACITY;
}

static cudaError_t allocate(Arena *arena, void **address, size_t size) {
    size_t offset = atomic_fetch_add(&arena->used, (size / ALIGNMENT + 1) * ALIGNMENT);
    if (offset + size > CAPACITY) return cudaErrorMemoryAllocation;
    make_context();
    *address = memset(arena->start + offset, GARBAGE, size);
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **address, size_t size) { return allocate(&on_gpus, address, size); }
cudaError_t cudaFree(void *address) { return cudaSuccess; }
cudaError_t cudaFreeHost(void *address) { return cudaSuccess; }

cudaError_t cudaHostAlloc(void **address, size_t size, unsigned flags) {
    return allocate(&pinned, address, size);
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    *available = CAPACITY - on_gpus.used, *total = CAPACITY;
    return cudaSuccess;
}

static enum cudaMemoryType type_of(const void *address) {
    if (holds(&on_gpus, address)) return cudaMemoryTypeDevice;
    return holds(&pinned, address) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *address) {
    *found = (struct cudaPointerAttributes){.type = type_of(address)};
    return cudaSuccess;
}

typedef struct {
    void *target;
    const void *source;
    size_t size;
} Copy;

static void run_copy(void *argument) {
    Copy *copy = argument;
    memmove(copy->target, copy->source, copy->size);
    free(copy);
}

/* As on a real GPU, a copy is asynchronous only if the host's side of it is pinned. */
cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    Copy *copy = malloc(sizeof *copy);
    *copy = (Copy){target, source, size};
    enqueue(stream, run_copy, copy);
    bool is_pageable = type_of(target) == cudaMemoryTypeUnregistered ||
                       type_of(source) == cudaMemoryTypeUnregistered;
    return is_pageable ? cudaStreamSynchronize(stream) : cudaSuccess;
}
