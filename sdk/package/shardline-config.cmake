# Defines shardline::core, ::comm, ::aio and ::zero.

get_filename_component(_shardline_root "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

if(NOT TARGET shardline::core)
  add_library(shardline::core INTERFACE IMPORTED)
  set_target_properties(shardline::core PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${_shardline_root}/include"
    INTERFACE_LINK_OPTIONS -pthread
    INTERFACE_COMPILE_FEATURES cxx_std_20)
  foreach(_shardline_part comm aio zero)
    add_library(shardline::${_shardline_part} SHARED IMPORTED)
    set_target_properties(shardline::${_shardline_part} PROPERTIES
      IMPORTED_LOCATION "${_shardline_root}/lib/libshardline_${_shardline_part}.so"
      IMPORTED_SONAME "libshardline_${_shardline_part}.so"
      INTERFACE_LINK_LIBRARIES shardline::core)
  endforeach()
  set_property(TARGET shardline::zero APPEND PROPERTY
    INTERFACE_LINK_LIBRARIES shardline::comm shardline::aio)
endif()

foreach(_shardline_part ${shardline_FIND_COMPONENTS})
  if(shardline_FIND_REQUIRED_${_shardline_part} AND NOT TARGET shardline::${_shardline_part})
    set(shardline_FOUND FALSE)
    set(shardline_NOT_FOUND_MESSAGE "Shardline has no component ${_shardline_part}")
  endif()
endforeach()
unset(_shardline_root)
