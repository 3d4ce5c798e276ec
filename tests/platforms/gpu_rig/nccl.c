/* A simulated NCCL, between the threads or processes of one host.

   A communicator is a file that its ranks map, with a channel from each rank to each. A call
   becomes a kernel, which its stream runs: sends and receives, and then perhaps a reduction.

   It fails as NCCL does, going by NCCL's source:
   - Start-up waits for every rank, and nothing can interrupt it.
   - The first call that needs a peer waits on the host until that peer connects too, or an abort.
   - A kernel waits for its peers for ever, even for dead ones, until its communicator is aborted.
   - An abort also lets the other ranks' kernels end, with garbage and with no error. */
#include <fcntl.h>
#include <math.h>
#include <nccl.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

#include "streams.h"

#define CHANNEL_SIZE (256 << 10)
#define NAP 200 /* microseconds */

typedef struct {
    atomic_size_t written, read; /* bytes so far */
    char ring[CHANNEL_SIZE];
} Channel;

typedef struct {
    atomic_int started;
    atomic_bool aborted[GPUS], connected[GPUS][GPUS];
    Channel channels[GPUS][GPUS]; /* by sender, then receiver */
} Shared;

/* Never freed, since another thread may be inside a call when it is aborted. */
struct ncclComm {
    int rank, size;
    atomic_int kernels; /* launched, and not ended */
    Shared *shared;
};

typedef struct {
    int peer;
    bool sends;
    char *data;
    size_t left;
} Transfer;

typedef struct {
    char *parts; /* one from each rank; NULL if there is nothing to reduce */
    void *result;
    size_t count;
    ncclDataType_t type;
    ncclRedOp_t op;
} Reduction;

typedef struct {
    ncclComm_t comm;
    cudaStream_t stream;
    int count;
    Transfer transfers[2 * GPUS];
    Reduction reduction;
} Kernel;

/* Reductions. Like NCCL's, they round at every step, and MIN and MAX skip NaN. */

static const size_t WIDTH[ncclNumTypes] = {
    [ncclInt8] = 1,    [ncclUint8] = 1,   [ncclInt32] = 4,   [ncclInt64] = 8,
    [ncclFloat16] = 2, [ncclFloat32] = 4, [ncclFloat64] = 8, [ncclBfloat16] = 2};

static double combine_floats(double a, double b, ncclRedOp_t op) {
    return op == ncclSum ? a + b : op == ncclProd ? a * b : op == ncclMax ? fmax(a, b) : fmin(a, b);
}

static int64_t combine_integers(int64_t a, int64_t b, ncclRedOp_t op) {
    uint64_t wraps = a;
    if (op == ncclSum || op == ncclProd) return op == ncclSum ? wraps + b : wraps * b;
    return op == ncclMax ? MAX(a, b) : MIN(a, b);
}

static uint16_t combine_bfloat16(uint16_t a, uint16_t b, ncclRedOp_t op) {
    union { uint32_t bits; float value; } x = {(uint32_t)a << 16}, y = {(uint32_t)b << 16};
    x.value = combine_floats(x.value, y.value, op);
    return (x.bits + 0x7fff + (x.bits >> 16 & 1)) >> 16; /* to nearest, ties to even */
}

#define FOLD(T, combine) \
    for (size_t i = 0; i < r->count; i++) \
        ((T *)r->result)[i] = combine(((T *)r->result)[i], ((T *)part)[i], r->op)

static void reduce(Reduction *r, int ranks) {
    size_t size = r->count * WIDTH[r->type];
    memcpy(r->result, r->parts, size);
    for (int rank = 1; rank < ranks; rank++) {
        char *part = r->parts + rank * size;
        switch (r->type) {
        case ncclInt8: FOLD(int8_t, combine_integers); break;
        case ncclUint8: FOLD(uint8_t, combine_integers); break;
        case ncclInt32: FOLD(int32_t, combine_integers); break;
        case ncclInt64: FOLD(int64_t, combine_integers); break;
        case ncclBfloat16: FOLD(uint16_t, combine_bfloat16); break;
        case ncclFloat16: FOLD(_Float16, combine_floats); break;
        case ncclFloat32: FOLD(float, combine_floats); break;
        case ncclFloat64: FOLD(double, combine_floats); break;
        default: abort();
        }
    }
}

/* Running a kernel, on its stream's thread */

/* Move as many bytes as can be moved now, and return how many. */
static size_t advance(ncclComm_t comm, Transfer *t) {
    Shared *shared = comm->shared;
    bool aborted = shared->aborted[comm->rank] || shared->aborted[t->peer];
    Channel *channel = t->sends ? &shared->channels[comm->rank][t->peer]
                                : &shared->channels[t->peer][comm->rank];
    atomic_size_t *position = t->sends ? &channel->written : &channel->read;
    size_t held = channel->written - channel->read, offset = *position % CHANNEL_SIZE;
    size_t possible = t->sends ? CHANNEL_SIZE - held : held;
    size_t size = MIN(t->left, MIN(possible, CHANNEL_SIZE - offset));
    if (size) {
        char *ring = channel->ring + offset;
        memcpy(t->sends ? ring : t->data, t->sends ? t->data : ring, size);
        *position += size;
    } else if (aborted) {
        size = t->left;
        if (!t->sends) memset(t->data, GARBAGE, size);
    }
    t->data += size, t->left -= size;
    return size;
}

static void run(void *argument) {
    Kernel *kernel = argument;
    for (size_t left = 1; left;) {
        size_t moved = left = 0;
        for (Transfer *t = kernel->transfers; t < kernel->transfers + kernel->count; t++) {
            moved += advance(kernel->comm, t);
            left += t->left;
        }
        if (left && !moved) usleep(NAP);
    }
    if (kernel->reduction.parts) reduce(&kernel->reduction, kernel->comm->size);
    kernel->comm->kernels--;
    free(kernel->reduction.parts);
    free(kernel);
}

/* Building and launching a kernel. A group may hold one send and one receive for each peer. */

static _Thread_local int depth;
static _Thread_local Kernel *building;

static bool connect_peers(Kernel *kernel) {
    Shared *shared = kernel->comm->shared;
    int rank = kernel->comm->rank;
    for (int i = 0; i < kernel->count; i++)
        shared->connected[rank][kernel->transfers[i].peer] = true;
    for (int i = 0; i < kernel->count; i++)
        while (!shared->connected[kernel->transfers[i].peer][rank]) {
            if (shared->aborted[rank]) return false;
            usleep(NAP);
        }
    return true;
}

ncclResult_t ncclGroupStart(void) {
    depth++;
    return ncclSuccess;
}

/* Launch what has been built, unless a group is open. */
static ncclResult_t launch(void) {
    Kernel *kernel = building;
    if (depth || !kernel) return ncclSuccess;
    building = NULL;
    if (!connect_peers(kernel)) {
        free(kernel->reduction.parts);
        free(kernel);
        return ncclInternalError;
    }
    kernel->comm->kernels++;
    enqueue(kernel->stream, run, kernel);
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void) {
    depth--;
    return launch();
}

static void begin(ncclComm_t comm, cudaStream_t stream) {
    if (!building) building = calloc(1, sizeof *building);
    building->comm = comm, building->stream = stream;
}

static void add(int peer, bool sends, const void *data, size_t size) {
    for (Transfer *t = building->transfers; t < building->transfers + building->count; t++)
        if (t->peer == peer && t->sends == sends) abort();
    building->transfers[building->count++] = (Transfer){peer, sends, (char *)data, size};
}

static void send_to_all(const char *data, size_t size, size_t stride) {
    for (int peer = 0; peer < building->comm->size; peer++)
        add(peer, true, data + peer * stride, size);
}

static void receive_from_all(char *room, size_t size) {
    for (int peer = 0; peer < building->comm->size; peer++)
        add(peer, false, room + peer * size, size);
}

static void reduce_from_all(void *result, size_t count, ncclDataType_t type, ncclRedOp_t op) {
    if (op > ncclMin) abort(); /* ringcomm divides for itself */
    char *parts = malloc(building->comm->size * count * WIDTH[type]);
    building->reduction = (Reduction){parts, result, count, type, op};
    receive_from_all(parts, count * WIDTH[type]);
}

/* The calls */

ncclResult_t ncclSend(const void *in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    begin(comm, stream);
    add(peer, true, in, count * WIDTH[type]);
    return launch();
}

ncclResult_t ncclRecv(void *out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    begin(comm, stream);
    add(peer, false, out, count * WIDTH[type]);
    return launch();
}

ncclResult_t ncclBcast(void *data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
    begin(comm, stream);
    if (comm->rank == root) send_to_all(data, count * WIDTH[type], 0);
    add(root, false, data, count * WIDTH[type]);
    return launch();
}

ncclResult_t ncclAllGather(const void *in, void *out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
    begin(comm, stream);
    send_to_all(in, count * WIDTH[type], 0);
    receive_from_all(out, count * WIDTH[type]);
    return launch();
}

ncclResult_t ncclAllReduce(const void *in, void *out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    begin(comm, stream);
    send_to_all(in, count * WIDTH[type], 0);
    reduce_from_all(out, count, type, op);
    return launch();
}

ncclResult_t ncclReduceScatter(const void *in, void *out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    begin(comm, stream);
    send_to_all(in, count * WIDTH[type], count * WIDTH[type]);
    reduce_from_all(out, count, type, op);
    return launch();
}

ncclResult_t ncclReduce(const void *in, void *out, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
    begin(comm, stream);
    add(root, true, in, count * WIDTH[type]);
    if (comm->rank == root) reduce_from_all(out, count, type, op);
    return launch();
}

/* Communicators */

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    *id = (ncclUniqueId){0};
    snprintf(id->internal, sizeof id->internal, "%s/nccl-XXXXXX", getenv("RIG_FOLDER"));
    return close(mkstemp(id->internal)) ? ncclSystemError : ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
    /* A bound that is not set is INT_MIN, and NCCL compares it all the same. */
    if (size > GPUS || config->minCTAs > config->maxCTAs) return ncclInvalidArgument;
    if (config->blocking == 0) return ncclInvalidUsage; /* that mode is not simulated */
    make_context();
    int file = open(id.internal, O_RDWR);
    if (file < 0 || ftruncate(file, sizeof(Shared))) return ncclSystemError;
    Shared *shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (shared == MAP_FAILED) return ncclSystemError;
    if (++shared->started == size) unlink(id.internal);
    while (shared->started < size) usleep(NAP);
    *made = malloc(sizeof **made);
    **made = (struct ncclComm){.rank = rank, .size = size, .shared = shared};
    return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    while (comm->kernels) usleep(NAP);
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return ncclCommFinalize(comm); }

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    if (!comm) return ncclSuccess;
    comm->shared->aborted[comm->rank] = true;
    return ncclCommFinalize(comm);
}

/* Tests set this. The communicators in which the process has that rank then report an error. */
atomic_int rank_with_network_error = -1;

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) {
    if (!comm) return ncclInvalidArgument;
    *error = comm->rank == rank_with_network_error ? ncclRemoteError : ncclSuccess;
    return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int *size) {
    *size = comm->size;
    return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank) {
    *rank = comm->rank;
    return ncclSuccess;
}
