/* Peers `ompi` and `ompi-pindown`, in an MPI job of two processes. Rank 0 puts from a random one of
 * `parameter` buffers into rank 1's window, and waits for it. With `-container`, they run in its filter. */
#include "bench.h"
#include "container.h"

#include <mpi.h>

enum { LENGTH = 16 << 10, STRIDE = 2 * LENGTH, OPS = 200 };

static MPI_Win window;
static char *buffers, **changing;

static void put(char *buffer)
{
    MPI_Put(buffer, LENGTH, MPI_BYTE, 1, 0, LENGTH, MPI_BYTE, window);
    MPI_Win_flush(1, window);
}

static struct sample put_random(void)
{
    static uint64_t state = SEED;
    struct sample s = sample_begin();
    for (size_t i = 0; i < OPS; i++)
        put(buffers + below(next_random(&state), parameter) * STRIDE);
    return sample_end(s);
}

/* From 16 to 256 KiB, of which the first 16 are sent. */
static void renew(size_t index, uint64_t *state)
{
    free(changing[index]);
    REQUIRE((changing[index] = malloc(LENGTH << below(next_random(state), 5))));
    memset(changing[index], 1, LENGTH);
}

static struct sample put_changing(void)
{
    static uint64_t state = SEED;
    struct sample s = sample_begin();
    for (size_t i = 0; i < OPS; i++) {
        size_t index = below(next_random(&state), parameter);
        if (i % 10 == 0)
            renew(index, &state);
        put(changing[index]);
    }
    return sample_end(s);
}

int main(int argc, char **argv)
{
    static char inbox[LENGTH];
    int rank;
    bench_init(argc, argv);
    setenv("OMPI_MCA_rcache", strstr(peer, "pindown") ? "pindown" : "grdma", 1);
    if (is_in_container())
        enter_container();
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Win_create(inbox, LENGTH, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    if (rank == 0) {
        uint64_t state = SEED;
        MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, window);
        if (workload_is("put")) {
            REQUIRE((buffers = malloc(parameter * STRIDE)));
            for (size_t i = 0; i < parameter; i++)
                put(memset(buffers + i * STRIDE, 1, LENGTH));
        } else {
            REQUIRE((changing = calloc(parameter, sizeof *changing)));
            for (size_t i = 0; i < parameter; i++)
                renew(i, &state), put(changing[i]);
        }
        measure(changing ? put_changing : put_random, OPS);
        MPI_Win_unlock(1, window);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    REQUIRE(rank == 0 || (inbox[0] == 1 && inbox[LENGTH - 1] == 1));
    MPI_Win_free(&window);
    return MPI_Finalize();
}
