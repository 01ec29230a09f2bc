/* The released structs. Those that go with their size may grow, and nothing else changes. */
#include <pindown.h>

#define AT(type, field, offset) _Static_assert(offsetof(pindown_##type, field) == offset, #field)
#define FIXED(type, size) _Static_assert(sizeof(pindown_##type) == size, #type)
#define GROWS(type, size) _Static_assert(sizeof(pindown_##type) >= size, #type)

FIXED(keys, 24); AT(keys, rkey, 8); AT(keys, handle, 16);
FIXED(registrar, 24); AT(registrar, register_range, 8); AT(registrar, deregister_range, 16);
FIXED(lease, 80); AT(lease, region_start, 24); AT(lease, region_length, 32);
FIXED(buffer, 24); AT(buffer, length, 8); AT(buffer, access, 16);
GROWS(rail, 32); AT(rail, registrar, 8); AT(rail, bandwidth, 16); AT(rail, max_piece, 24);
GROWS(rail, 80); AT(rail, device, 32); AT(rail, fabric_domain, 48); AT(rail, is_zero_based, 72);
FIXED(region, 48); AT(region, start, 24); AT(region, id, 40);
GROWS(device, 48); AT(device, register_dmabuf, 24); AT(device, max_regions, 32);
GROWS(piece, 56); AT(piece, offset, 8); AT(piece, length, 16); AT(piece, keys, 24); AT(piece, remote_address, 48);
GROWS(allocation, 232); AT(allocation, size, 8); AT(allocation, access, 28); AT(allocation, keys, 40);
GROWS(statistics, 192); AT(statistics, merges, 80); AT(statistics, regions, 120); AT(statistics, monitor, 176);
GROWS(shared_statistics, 40); AT(shared_statistics, blocks, 8); AT(shared_statistics, page_size, 32);
GROWS(exchange, 40); AT(exchange, rank, 8); AT(exchange, all_gather, 24); AT(exchange, barrier, 32);
GROWS(target, 32); AT(target, address, 8); AT(target, rkeys, 16); AT(target, rails, 24);
GROWS(symmetric_info, 248); AT(symmetric_info, base, 16); AT(symmetric_info, domain, 40); AT(symmetric_info, keys, 56);
