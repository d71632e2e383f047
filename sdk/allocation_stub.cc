// Stands in for the program's libstdc++ while the libraries are linked, and never runs. They hold a
// C++ runtime of their own, but strings cross the border, so they must allocate as the program
// does.

#include <cstddef>
#include <new>

void* operator new(std::size_t /*bytes*/) { __builtin_trap(); }
void* operator new[](std::size_t /*bytes*/) { __builtin_trap(); }
void* operator new(std::size_t /*bytes*/, const std::nothrow_t& /*tag*/) noexcept { return {}; }
void* operator new[](std::size_t /*bytes*/, const std::nothrow_t& /*tag*/) noexcept { return {}; }
void operator delete(void* /*memory*/) noexcept {}
void operator delete[](void* /*memory*/) noexcept {}
void operator delete(void* /*memory*/, std::size_t /*bytes*/) noexcept {}
void operator delete[](void* /*memory*/, std::size_t /*bytes*/) noexcept {}
