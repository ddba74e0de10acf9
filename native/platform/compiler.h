// The extensions of the compiler that the rest of the code uses. compiler_gnu.h says what each is.
#pragma once

#ifdef _WIN32  // MinGW too, so that what it builds is what MSVC does
#include "platform/compiler_msvc.h"
#else
#include "platform/compiler_gnu.h"
#endif
