cmake_minimum_required(VERSION 3.18...3.31)
project(replaybank LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS native/*.cpp)
set(SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")
option(WHOLE_PROGRAM "Optimize across files" ON)
if(SANITIZE)
  add_compile_options(-fsanitize=${SANITIZE} -fno-sanitize-recover=all -O1 -g1 -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${SANITIZE})
elseif(WHOLE_PROGRAM)
  set(whole_program LTO)
endif()
nanobind_add_module(_native NB_STATIC NOMINSIZE ${whole_program} NB_SUPPRESS_WARNINGS ${sources})
target_include_directories(_native PRIVATE native)
target_include_directories(_native SYSTEM PRIVATE ${Python_NumPy_INCLUDE_DIRS})
# No -march flag: one build must run on every processor of its architecture. Without contraction,
# sums and therefore seeded draws come out the same on all of them.
if(MSVC)
  # Python may have loaded an older C++ runtime, in which mutexes of the newer form crash.
  target_compile_definitions(_native PRIVATE _DISABLE_CONSTEXPR_MUTEX_CONSTRUCTOR)
  target_compile_options(_native PRIVATE /fp:precise /utf-8)
else()
  target_compile_options(_native PRIVATE -Wall -Wextra -fno-math-errno -ffp-contract=off
    $<$<PLATFORM_ID:Linux>:-fno-plt> $<$<PLATFORM_ID:Windows>:-fno-strict-aliasing>)
endif()

install(TARGETS _native LIBRARY DESTINATION replaybank)
