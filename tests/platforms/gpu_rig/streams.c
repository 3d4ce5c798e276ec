/* CUDA's streams and events. A stream is a thread that runs jobs in order, so work really is
   asynchronous, and a missing wait reads stale memory. An event is a place in a stream's order. */
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>

#include "streams.h"

typedef struct Job {
    void (*run)(void *);
    void *argument;
    struct Job *next;
} Job;

struct CUstream_st {
    Job *first, *last;
    long enqueued, finished;
    bool has_thread; /* only while it has jobs, since torch makes streams by the hundred */
    int device, priority;
    cudaStream_t older; /* all streams form a list */
};

struct CUevent_st {
    cudaStream_t stream; /* NULL until it is recorded */
    long place;          /* it is reached once the stream has finished this many jobs */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards every stream */
static pthread_cond_t job_finished = PTHREAD_COND_INITIALIZER;
static struct CUstream_st default_streams[GPUS], *newest;

static cudaStream_t resolve(cudaStream_t stream) {
    int device;
    cudaGetDevice(&device);
    make_context();
    return stream && stream != cudaStreamLegacy ? stream : &default_streams[device];
}

static void *serve(void *argument) {
    cudaStream_t stream = argument;
    pthread_mutex_lock(&lock);
    for (Job *job; (job = stream->first); free(job)) {
        pthread_mutex_unlock(&lock);
        job->run(job->argument);
        pthread_mutex_lock(&lock);
        stream->first = job->next;
        stream->finished++;
        pthread_cond_broadcast(&job_finished);
    }
    stream->has_thread = false;
    pthread_mutex_unlock(&lock);
    return NULL;
}

void enqueue(cudaStream_t stream, void (*run)(void *), void *argument) {
    Job *job = malloc(sizeof *job);
    *job = (Job){run, argument, NULL};
    stream = resolve(stream);
    pthread_mutex_lock(&lock);
    *(stream->first ? &stream->last->next : &stream->first) = job;
    stream->last = job;
    stream->enqueued++;
    if (!stream->has_thread) {
        pthread_t thread;
        if (pthread_create(&thread, NULL, serve, stream)) abort();
        pthread_detach(thread);
        stream->has_thread = true;
    }
    pthread_mutex_unlock(&lock);
}

/* Events */

static cudaError_t check(struct CUevent_st event, bool waits) {
    if (!event.stream) return cudaSuccess;
    pthread_mutex_lock(&lock);
    while (waits && event.stream->finished < event.place) pthread_cond_wait(&job_finished, &lock);
    bool reached = event.stream->finished >= event.place;
    pthread_mutex_unlock(&lock);
    return reached ? cudaSuccess : cudaErrorNotReady;
}

static struct CUevent_st end_of(cudaStream_t stream) {
    stream = resolve(stream);
    pthread_mutex_lock(&lock);
    struct CUevent_st event = {stream, stream->enqueued};
    pthread_mutex_unlock(&lock);
    return event;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    make_context();
    *event = calloc(1, sizeof **event);
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    free(event);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    *event = end_of(stream);
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventCreate(cudaEvent_t *event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventQuery(cudaEvent_t event) { return check(*event, false); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return check(*event, true); }

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    *milliseconds = 1; /* DDP asks, for its statistics */
    return cudaSuccess;
}

/* Streams */

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    make_context();
    *stream = calloc(1, sizeof **stream);
    cudaGetDevice(&(*stream)->device);
    pthread_mutex_lock(&lock);
    (*stream)->priority = priority;
    (*stream)->older = newest;
    newest = *stream;
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
    *priority = resolve(stream)->priority;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0, *greatest = -1;
    return cudaSuccess;
}

static void await_event(void *event) {
    cudaEventSynchronize(event);
    cudaEventDestroy(event);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    if (cudaEventQuery(event) == cudaErrorNotReady) {
        cudaEvent_t copy = malloc(sizeof *copy); /* the caller may record its own again */
        *copy = *event;
        enqueue(stream, await_event, copy);
    }
    return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *argument) {
    enqueue(stream, function, argument);
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return check(end_of(stream), false); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return check(end_of(stream), true); }

cudaError_t cudaDeviceSynchronize(void) {
    int device;
    cudaGetDevice(&device);
    for (cudaStream_t stream = newest; stream; stream = stream->older)
        if (stream->device == device) cudaStreamSynchronize(stream);
    return cudaStreamSynchronize(NULL);
}

/* No stream is ever captured in a graph. */

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *count) {
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    return cudaSuccess;
}
