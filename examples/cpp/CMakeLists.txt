cmake_minimum_required(VERSION 3.16)
project(train LANGUAGES CXX)

find_package(shardline REQUIRED)

add_executable(train train.cc)
target_link_libraries(train PRIVATE shardline::zero)

# With MPI, the same program can span hosts.
find_package(MPI QUIET COMPONENTS CXX)
if(MPI_FOUND)
  add_executable(train_mpi train.cc)
  target_compile_definitions(train_mpi PRIVATE WITH_MPI)
  target_link_libraries(train_mpi PRIVATE shardline::zero MPI::MPI_CXX)
endif()
