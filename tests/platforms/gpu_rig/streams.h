/* What the simulated NCCL needs of the simulated CUDA runtime. */
#include <cuda_runtime_api.h>

#define GPUS 8

/* Fresh memory is filled with this byte, and so is what an aborted kernel passes on. */
#define GARBAGE 0x7f

/* Give the calling thread's GPU a context, as nearly any use of a real one does. */
void make_context(void);

/* Have the stream's thread call `run(argument)`, after all that the stream holds now. */
void enqueue(cudaStream_t stream, void (*run)(void *), void *argument);
