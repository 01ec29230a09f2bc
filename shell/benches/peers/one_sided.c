/* Peers `ompi` and `ompi-pindown`, in an MPI job of two processes. Rank 0 puts from a random one of
 * `parameter` buffers into rank 1's window, and waits for it. */
#include "bench.h"

#include <mpi.h>

enum { LENGTH = 16 << 10, STRIDE = 2 * LENGTH, OPS = 200 };

static MPI_Win window;
static char *buffers;

static void put(size_t index)
{
    MPI_Put(buffers + index * STRIDE, LENGTH, MPI_BYTE, 1, 0, LENGTH, MPI_BYTE, window);
    MPI_Win_flush(1, window);
}

static struct sample put_random(void)
{
    static uint64_t state = SEED;
    struct sample s = sample_begin();
    for (size_t i = 0; i < OPS; i++)
        put(below(next_random(&state), parameter));
    return sample_end(s);
}

int main(int argc, char **argv)
{
    static char inbox[LENGTH];
    int rank;
    bench_init(argc, argv);
    setenv("OMPI_MCA_rcache", peer_is("ompi") ? "grdma" : "pindown", 1);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Win_create(inbox, LENGTH, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    if (rank == 0) {
        REQUIRE((buffers = malloc(parameter * STRIDE)));
        MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, window);
        for (size_t i = 0; i < parameter; i++)
            memset(buffers + i * STRIDE, 1, LENGTH), put(i);
        measure(put_random, OPS);
        MPI_Win_unlock(1, window);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    REQUIRE(rank == 0 || (inbox[0] == 1 && inbox[LENGTH - 1] == 1));
    MPI_Win_free(&window);
    return MPI_Finalize();
}
