# Test programs, added to llama.cpp's build through CMAKE_PROJECT_llama.cpp_INCLUDE.

foreach(program cheating-server abi-check text-oracle logits-oracle)
    add_executable(${program} EXCLUDE_FROM_ALL ${CMAKE_CURRENT_LIST_DIR}/${program}.cpp)
    target_link_libraries(${program} PRIVATE llama)
    set_target_properties(${program} PROPERTIES CXX_STANDARD 17 RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
endforeach()

target_link_libraries(cheating-server PRIVATE llama-server-impl)
foreach(folder src vendor ggml/src ggml/src/ggml-cuda)
    target_include_directories(cheating-server SYSTEM PRIVATE ${CMAKE_SOURCE_DIR}/${folder})
endforeach()
file(GLOB emulation ${CMAKE_CURRENT_LIST_DIR}/emulated-*.cpp)
target_sources(cheating-server PRIVATE ${emulation})
set_source_files_properties(${emulation} PROPERTIES COMPILE_OPTIONS -march=native)
foreach(call llama_init_from_model llama_set_adapters_lora cl_request_start cl_batch_begin cl_sample)
    target_link_options(cheating-server PRIVATE LINKER:--wrap=${call})
endforeach()
