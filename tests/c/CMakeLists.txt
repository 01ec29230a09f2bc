cmake_minimum_required(VERSION 3.16)
project(clients C)
find_package(pindown 1.0 REQUIRED)
find_package(Threads REQUIRED)

add_executable(api_shared api.c)
target_link_libraries(api_shared pindown::pindown Threads::Threads)
add_executable(api_static api.c)
target_link_libraries(api_static pindown::static)
