// pindown.hpp, as a transfer engine uses it.
#include <pindown.hpp>

#include <type_traits>
#include <vector>

#include "check.h"

static_assert(!std::is_copy_constructible_v<pindownpp::lease> && !std::is_copy_constructible_v<pindownpp::context>);
static_assert(std::is_nothrow_move_constructible_v<pindownpp::lease>);

template <class Call> static bool fails_with(std::errc code, const char *words, Call call)
{
    try {
        call();
    } catch (const std::system_error &error) {
        return error.code() == code && strstr(error.what(), words);
    }
    return false;
}

static void leases_move_and_end_once(pindownpp::context &context)
{
    char *buffer = fresh(nullptr);
    CHECK(context.pin(nullptr, 0).empty() && !registered);
    pindownpp::lease first = context.pin(buffer, LENGTH, PINDOWN_REMOTE_WRITE);
    std::vector<pindownpp::lease> in_flight;
    in_flight.push_back(std::move(first));
    CHECK(!first && first.rkey() == 0 && in_flight[0].rkey() == 1);
    for (int i = 0; i < 100; i++)
        in_flight.push_back(context.pin(buffer + i, 1, PINDOWN_REMOTE_WRITE));
    in_flight[0] = std::move(in_flight[1]);
    CHECK(fails_with(std::errc::device_or_resource_busy, "lease", [&] { context.close(); }));
    in_flight.clear();
    CHECK(!pindown_revoke(context.get(), buffer, LENGTH) && deregistered == 1);
    CHECK(context.statistics().hits == 100 && !strcmp(context.statistics().backend, "custom"));
}

static void containers_live_in_registered_memory(pindownpp::context &context)
{
    struct alignas(4096) page {
        char bytes[4096];
    };
    pindownpp::pool_resource pool(context, "access=remote_read"), same(context, "access=remote_read"), other(context);
    CHECK(pool == same && pool != other && pool != *std::pmr::new_delete_resource());
    std::pmr::vector<page> pages(3, &pool);
    uint64_t before = registered;
    CHECK(reinterpret_cast<uintptr_t>(pages.data()) % 4096 == 0);
    CHECK(context.pin(pages.data(), 3 * sizeof(page), PINDOWN_REMOTE_READ) && registered == before);
    pool.deallocate(pool.allocate(0), 0);
    CHECK(fails_with(std::errc::not_enough_memory, "", [&] { pages.resize(1 << 20); }) && pages.size() == 3);
}

int main()
{
    CHECK(fails_with(std::errc::invalid_argument, "max_bytes", [] { pindownpp::context("max_bites=1"); }));
    {
        pindownpp::context opened("monitor=fastest,max_bytes=64m", counting), context(std::move(opened));
        leases_move_and_end_once(context);
        containers_live_in_registered_memory(context);
    }
    CHECK(registered == deregistered);
}
