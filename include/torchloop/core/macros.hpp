#pragma once

// The CMake targets define TORCHLOOP_WITH_CUDA, _MPI and _NCCL for what they find. A function whose
// body depends on those lies in an inline namespace that is named after them. So files that were
// compiled with different macros can be linked together, and each keeps its own behaviour.

#ifdef TORCHLOOP_WITH_CUDA
#define TORCHLOOP_CAPTURE_NAMESPACE with_cuda
#else
#define TORCHLOOP_CAPTURE_NAMESPACE without_cuda
#endif

#if defined(TORCHLOOP_WITH_MPI) && defined(TORCHLOOP_WITH_NCCL)
#define TORCHLOOP_JOIN_NAMESPACE with_mpi_and_nccl
#elif defined(TORCHLOOP_WITH_MPI)
#define TORCHLOOP_JOIN_NAMESPACE with_mpi
#elif defined(TORCHLOOP_WITH_NCCL)
#define TORCHLOOP_JOIN_NAMESPACE with_nccl
#else
#define TORCHLOOP_JOIN_NAMESPACE without_mpi_or_nccl
#endif
