/* Writes messages into the receiver's buffers. */
#include "connection.h"

static void send_message(struct connection *peer, pindown *cache, const unsigned char *buffer)
{
    uint64_t address = hear(peer);
    uint64_t rkey = hear(peer);

    /* The card only reads this buffer, which needs no access flag. */
    pindown_lease lease;
    TRY(pindown_pin(cache, buffer, LENGTH, 0, &lease));
    rdma_write(peer, buffer, (uint32_t)lease.keys.lkey, address, (uint32_t)rkey);
    pindown_unpin(cache, &lease); /* Only after the completion. */
    tell(peer, LENGTH);
}

int main(int argc, char **argv)
{
    struct connection peer = connection_open(SENDER, argc, argv);
    pindown *cache;
    TRY(pindown_open_verbs(NULL, peer.pd, &cache));

    for (int round = 0; round < BUFFERS; round++) {
        unsigned char *buffer = malloc(LENGTH);
        CHECK(buffer);
        for (int message = 1; message <= MESSAGES; message++) {
            for (size_t index = 0; index < LENGTH; index++)
                buffer[index] = pattern(round * MESSAGES + message, index);
            send_message(&peer, cache, buffer);
        }
        free(buffer);
    }

    TRY(pindown_close(cache));
    connection_close(&peer);
    return 0;
}
