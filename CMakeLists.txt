cmake_minimum_required(VERSION 3.20)
project(keel LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

set(KEEL_SANITIZE "" CACHE STRING "Build the C++ tests instead of the module, with these sanitizers, or 'none'")

find_package(Threads REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

# Contraction would make a handler's results depend on the compiler.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off
                    "-ffile-prefix-map=${PROJECT_SOURCE_DIR}=.")
if(KEEL_SANITIZE AND NOT KEEL_SANITIZE STREQUAL "none")
  add_compile_options(-fsanitize=${KEEL_SANITIZE} -fno-sanitize-recover=all -g1 -O1)
  add_link_options(-fsanitize=${KEEL_SANITIZE})
endif()

# An object library, because nothing refers to a handler but its own registration.
file(GLOB_RECURSE RUNTIME_SOURCES CONFIGURE_DEPENDS xla_ffi/runtime/*.cc xla_ffi/handlers/*.cc)
add_library(runtime OBJECT ${RUNTIME_SOURCES})
target_include_directories(runtime PUBLIC "${PROJECT_SOURCE_DIR}")
target_include_directories(runtime SYSTEM PUBLIC "${JAXLIB_DIR}/include")
target_link_libraries(runtime PUBLIC Threads::Threads)
if(NOT KEEL_SANITIZE)
  # This relies on loops being unrolled and vectorised.
  set_source_files_properties(xla_ffi/handlers/argsort.cc PROPERTIES COMPILE_OPTIONS "-O3;-Wno-psabi")
  # Its loops over lanes become single instructions. Neither flag changes a result.
  set_source_files_properties(xla_ffi/runtime/interpreter/steps.cc
                              PROPERTIES COMPILE_OPTIONS "-O3;-fno-math-errno;-fno-trapping-math")
endif()
# These pass vectors only between functions that are inlined.
file(GLOB FFT_SOURCES xla_ffi/handlers/fft/*.cc)
set_source_files_properties(${FFT_SOURCES} PROPERTIES COMPILE_OPTIONS -Wno-psabi)

if(KEEL_SANITIZE)
  enable_testing()
  file(GLOB TEST_SOURCES CONFIGURE_DEPENDS xla_ffi/tests/*_test.cc)
  foreach(source ${TEST_SOURCES})
    get_filename_component(name "${source}" NAME_WE)
    add_executable(${name} "${source}")
    target_link_libraries(${name} PRIVATE runtime)
    add_test(NAME ${name} COMMAND ${name})
  endforeach()
else()
  execute_process(COMMAND "${Python_EXECUTABLE}" -m pybind11 --cmakedir
                  OUTPUT_VARIABLE PYBIND11_HINT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(pybind11 CONFIG REQUIRED HINTS "${PYBIND11_HINT}")
  file(GLOB PLUGIN_SOURCES CONFIGURE_DEPENDS plugin/*.cc)
  pybind11_add_module(_native NO_EXTRAS ${PLUGIN_SOURCES})
  target_compile_options(_native PRIVATE -include plugin/weak_python.h)
  target_link_libraries(_native PRIVATE runtime rt ${CMAKE_DL_LIBS})
  install(TARGETS _native DESTINATION jax_keel)
endif()
