# Defines commitllm::commitllm, the shared library, and commitllm::static.
if(NOT TARGET commitllm::commitllm)
    get_filename_component(commitllm_PREFIX "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
    add_library(commitllm::commitllm SHARED IMPORTED)
    add_library(commitllm::static STATIC IMPORTED)
    set_target_properties(commitllm::commitllm commitllm::static PROPERTIES INTERFACE_INCLUDE_DIRECTORIES "${commitllm_PREFIX}/include")
    set_target_properties(commitllm::commitllm PROPERTIES IMPORTED_LOCATION "${commitllm_PREFIX}/lib/libcommitllm.so")
    set_target_properties(commitllm::static PROPERTIES
        IMPORTED_LOCATION "${commitllm_PREFIX}/lib/libcommitllm.a" INTERFACE_LINK_LIBRARIES "pthread;dl;m")
endif()
