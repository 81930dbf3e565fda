# {{ mark }}
cmake_minimum_required(VERSION 3.13)
project({{ prefix }} C)

if(CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

add_library({{ prefix }} {{ prefix }}.c)
target_include_directories({{ prefix }} PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
set_target_properties({{ prefix }} PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
if(NOT MSVC)
  # Without fused multiply-adds, every processor rounds alike.
  target_compile_options({{ prefix }} PRIVATE -ffp-contract=off)
  target_link_libraries({{ prefix }} PUBLIC m)
endif()

if(NOT CMAKE_CROSSCOMPILING)
  enable_testing()
  add_executable({{ prefix }}_self_test self_test.c)
  target_link_libraries({{ prefix }}_self_test {{ prefix }})
  add_test(NAME {{ prefix }}_self_test COMMAND {{ prefix }}_self_test)
endif()
