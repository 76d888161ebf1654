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

# These need targets that llama.cpp defines later.
set(COMMITLLM_TESTS ${CMAKE_CURRENT_LIST_DIR})
function(commitllm_add_engines)
    # It takes only JSON and HTTP from llama.cpp's vendored libraries.
    add_executable(w8a8-engine EXCLUDE_FROM_ALL ${COMMITLLM_TESTS}/w8a8-engine.cpp)
    target_include_directories(w8a8-engine SYSTEM PRIVATE ${COMMITLLM_INCLUDE_DIR} ${CMAKE_SOURCE_DIR}/vendor)
    target_link_libraries(w8a8-engine PRIVATE cpp-httplib ${COMMITLLM_LIBRARY} ${CMAKE_DL_LIBS})

    # The server with its CPU back end compiled again, for AVX2 alone. The linker then takes nothing from the native one.
    find_package(OpenMP QUIET)
    get_target_property(sources ggml-cpu SOURCES)
    list(TRANSFORM sources PREPEND ${CMAKE_SOURCE_DIR}/ggml/src/)
    add_executable(avx2-server EXCLUDE_FROM_ALL ${CMAKE_SOURCE_DIR}/tools/server/main.cpp ${sources})
    target_compile_definitions(avx2-server PRIVATE $<TARGET_PROPERTY:ggml-cpu,COMPILE_DEFINITIONS>)
    target_include_directories(avx2-server PRIVATE $<TARGET_PROPERTY:ggml-cpu,INCLUDE_DIRECTORIES>)
    target_link_libraries(avx2-server PRIVATE llama-server-impl $<TARGET_PROPERTY:ggml-cpu,LINK_LIBRARIES>)
    if (CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
        target_compile_options(avx2-server PRIVATE -march=x86-64-v3)
    endif()

    set_target_properties(w8a8-engine avx2-server PROPERTIES CXX_STANDARD 17 RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
endfunction()
cmake_language(DEFER CALL commitllm_add_engines)
