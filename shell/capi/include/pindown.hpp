// pindown for C++17: owning types over pindown.h. Failures throw std::system_error, whose code is
// the errno value of the C call, and whose message has the cause and the remedy.
#ifndef PINDOWN_HPP
#define PINDOWN_HPP

#include <pindown.h>

#include <cstddef>
#include <cstdint>
#include <memory_resource>
#include <string>
#include <system_error>
#include <utility>

// In C, `pindown` is the name of the context's type.
namespace pindownpp {

// Throws unless `code`, the result of a function of pindown.h, is 0.
inline void check(int code)
{
    if (code)
        throw std::system_error(code, std::generic_category(), pindown_last_error());
}

// Keeps a buffer registered until it is destroyed or reset, on any thread. It must not outlive its
// context. An empty one has keys of 0.
class [[nodiscard]] lease {
public:
    lease() noexcept = default;
    // Takes over a lease that a function of pindown.h has given.
    lease(pindown *owner, const pindown_lease &held) noexcept : owner_(owner), held_(held) {}
    lease(lease &&other) noexcept
        : owner_(std::exchange(other.owner_, nullptr)), held_(std::exchange(other.held_, {}))
    {
    }
    lease &operator=(lease &&other) noexcept
    {
        lease taken(std::move(other));
        std::swap(owner_, taken.owner_);
        std::swap(held_, taken.held_);
        return *this;
    }
    ~lease()
    {
        if (owner_)
            pindown_unpin(owner_, &held_);
    }

    void reset() noexcept { *this = lease(); }
    bool empty() const noexcept { return !owner_; }
    explicit operator bool() const noexcept { return !empty(); }
    std::uint64_t lkey() const noexcept { return held_.keys.lkey; }
    std::uint64_t rkey() const noexcept { return held_.keys.rkey; }
    // The keys, the registrar's handle, and all that the keys reach.
    const pindown_lease &get() const noexcept { return held_; }

private:
    pindown *owner_ = nullptr;
    pindown_lease held_{};
};

// A device, its registration cache and its pools. `settings` is "name=value,name=value".
class context {
public:
    explicit context(const std::string &settings = {})
    {
        check(pindown_open(settings.c_str(), nullptr, &handle_));
    }
    context(const std::string &settings, const pindown_registrar &registrar)
    {
        check(pindown_open(settings.c_str(), &registrar, &handle_));
    }
    // The protection domain has to outlive the context.
    context(const std::string &settings, ibv_pd *domain)
    {
        check(pindown_open_verbs(settings.c_str(), domain, &handle_));
    }
    // Takes over a context that a function of pindown.h has opened.
    explicit context(pindown *opened) noexcept : handle_(opened) {}
    context(context &&other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
    context &operator=(context &&other) noexcept
    {
        context taken(std::move(other));
        std::swap(handle_, taken.handle_);
        return *this;
    }
    // If a lease is left, the context stays open for it. Call close to learn of that.
    ~context() { pindown_close(handle_); }

    // Deregisters everything. After an exception with EBUSY, the context is still open.
    void close()
    {
        int code = pindown_close(handle_);
        if (std::errc(code) != std::errc::device_or_resource_busy)
            handle_ = nullptr;
        check(code);
    }

    // Leases a region that covers the buffer. Zero bytes need no key, and give an empty lease.
    lease pin(const void *address, std::size_t length, std::uint32_t access = 0) const
    {
        pindown_lease held;
        if (!length)
            return {};
        check(pindown_pin(handle_, address, length, access, &held));
        return {handle_, held};
    }

    pindown_statistics statistics(std::size_t rail = 0) const
    {
        pindown_statistics counters;
        check(pindown_get_statistics(handle_, rail, &counters, sizeof counters));
        return counters;
    }

    // For the functions of pindown.h.
    pindown *get() const noexcept { return handle_; }

private:
    pindown *handle_ = nullptr;
};

// Registered memory for std::pmr's containers. Neither it nor its blocks may outlive the context.
// When the pool has no room, it throws std::system_error with ENOMEM.
class pool_resource final : public std::pmr::memory_resource {
public:
    // `hints` are "key=value,key=value", such as "access=remote_read".
    explicit pool_resource(const context &owner, const std::string &hints = {}) : owner_(owner.get())
    {
        check(pindown_get_pool(owner_, hints.c_str(), &pool_));
    }

private:
    void *do_allocate(std::size_t bytes, std::size_t alignment) override
    {
        void *block;
        check(pindown_pool_allocate(pool_, bytes, alignment, &block));
        return block;
    }

    void do_deallocate(void *block, std::size_t, std::size_t) override { pindown_free(owner_, block); }

    // Containers hand blocks between equal resources, so equal ones must give the same rights.
    bool do_is_equal(const std::pmr::memory_resource &other) const noexcept override
    {
#if defined(__cpp_rtti)
        const auto *same = dynamic_cast<const pool_resource *>(&other);
        return same && same->pool_ == pool_;
#else
        return this == &other;
#endif
    }

    pindown *owner_;
    pindown_pool *pool_ = nullptr;
};

} // namespace pindownpp

#endif
