#include "processor.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace octavo {

#if defined(__x86_64__)

namespace {

// Linux kills a thread that uses the tiles without this. It refuses before version 5.16, and where
// a signal stack is too small for them. The permission covers all threads, and passes through fork.
[[maybe_unused]] bool may_use_tiles() {
#ifdef __linux__
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace

// The compiler's test reads CPUID, and also XCR0: whether the OS saves the wide registers.
Features detect_features() {
  Features has{};
  has.avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef OCTAVO_EMULATED_INTRINSICS  // a test build, whose later tiers are made of AVX2
  has.avxvnni = has.avx512 = has.avx512vnni = has.amx = has.avx2;
  has.zen = true;  // whose multiplier has every kind of tile
#else
  has.zen = __builtin_cpu_is("amd");
  has.avx512 = has.avx2 && __builtin_cpu_supports("avx512f") &&
               __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
               __builtin_cpu_supports("avx512vl");
  has.avx512vnni = has.avx512 && __builtin_cpu_supports("avx512vnni");
  has.vbmi = has.avx512vnni && __builtin_cpu_supports("avx512vbmi");  // all but Cascade Lake

  // Not every compiler has names for the rest.
  constexpr unsigned kAvxVnni = 1u << 4, kAmxTileAndInt8 = 3u << 24;
  unsigned eax, ebx, ecx, edx;
  if (!has.avx2 || !__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return has;
  has.amx = has.avx512vnni && (edx & kAmxTileAndInt8) == kAmxTileAndInt8 && may_use_tiles();
  has.avxvnni = eax >= 1 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & kAvxVnni);
#endif
  return has;
}

#elif defined(__aarch64__) && defined(__linux__)

Features detect_features() {
  constexpr unsigned long kDotProduct = 1ul << 20, kI8mm = 1ul << 13;
  Features has{};
  has.neondot = getauxval(AT_HWCAP) & kDotProduct;
  has.i8mm = has.neondot && (getauxval(AT_HWCAP2) & kI8mm);
  return has;
}

#elif defined(__aarch64__) && defined(__APPLE__)

Features detect_features() {
  const auto is_set = [](const char* name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value != 0;
  };
  Features has{};
  has.neondot = is_set("hw.optional.arm.FEAT_DotProd");
  has.i8mm = has.neondot && is_set("hw.optional.arm.FEAT_I8MM");
  return has;
}

#else

Features detect_features() { return {}; }

#endif

}  // namespace octavo
