# Test programs, added to llama.cpp's build through CMAKE_PROJECT_llama.cpp_INCLUDE.

add_executable(cheating-server EXCLUDE_FROM_ALL ${CMAKE_CURRENT_LIST_DIR}/cheating-server.cpp)
target_link_libraries(cheating-server PRIVATE llama-server-impl)
target_link_options(cheating-server PRIVATE LINKER:--wrap=llama_model_load_from_file,--wrap=llama_init_from_model)

add_executable(abi-check EXCLUDE_FROM_ALL ${CMAKE_CURRENT_LIST_DIR}/abi-check.cpp)
target_link_libraries(abi-check PRIVATE llama)

add_executable(text-oracle EXCLUDE_FROM_ALL ${CMAKE_CURRENT_LIST_DIR}/text-oracle.cpp)
target_link_libraries(text-oracle PRIVATE llama)

set_target_properties(cheating-server abi-check text-oracle PROPERTIES CXX_STANDARD 17 RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
