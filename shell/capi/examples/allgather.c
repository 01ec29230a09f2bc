/* A symmetric heap that is set up through the program's own MPI.
 *
 *   mpicc allgather.c $(pkg-config --cflags --libs pindown)
 *   mpirun -n 4 ./a.out
 */
#include <mpi.h>
#include <pindown.h>
#include <stdio.h>

#define CHECK(holds)                                                           \
    do {                                                                       \
        if (!(holds)) {                                                        \
            fprintf(stderr, "failed: %s\n%s\n", #holds, pindown_last_error()); \
            MPI_Abort(MPI_COMM_WORLD, 1);                                      \
        }                                                                      \
    } while (0)

static int all_gather(void *team, const void *mine, void *all, size_t length)
{
    return MPI_Allgather(mine, (int)length, MPI_BYTE, all, (int)length, MPI_BYTE, *(MPI_Comm *)team);
}

static int barrier(void *team) { return MPI_Barrier(*(MPI_Comm *)team); }

int main(int argc, char **argv)
{
    int rank, size;
    MPI_Comm team;
    MPI_Init(&argc, &argv);
    /* This node's processes, so that a put needs no network. */
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &team);
    MPI_Comm_rank(team, &rank);
    MPI_Comm_size(team, &size);

    pindown_exchange exchange = {&team, (size_t)rank, (size_t)size, all_gather, barrier};
    pindown_symmetric *heap;
    void *inbox;
    CHECK(!pindown_symmetric_open("symmetric_size=1m", &exchange, sizeof exchange, &heap));
    CHECK(!pindown_symmetric_allocate(heap, sizeof rank, 0, &inbox));
    CHECK(!pindown_symmetric_put(heap, inbox, &rank, sizeof rank, (size_t)((rank + 1) % size)));
    CHECK(!pindown_symmetric_barrier(heap));
    CHECK(*(int *)inbox == (rank + size - 1) % size);
    printf("PE %d of %d got %d at %p\n", rank, size, *(int *)inbox, inbox);

    CHECK(!pindown_symmetric_free(heap, inbox) && !pindown_symmetric_close(heap));
    MPI_Finalize();
    return 0;
}
