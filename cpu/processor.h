// The instructions that this process may use.
#pragma once

namespace octavo {

struct Features {
  bool avx2, avxvnni, avx512, avx512vnni, vbmi, amx;  // x86-64
  bool zen;            // AMD, whose vector units that multiply do not also convert
  bool neondot, i8mm;  // Arm
};

// On a processor with AMX, this asks the operating system for it, for the whole process.
Features detect_features();

}  // namespace octavo
