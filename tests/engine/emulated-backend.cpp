// The emulated device's memory, streams and graphs. Ops that have no emulated kernel run on the CPU back end.

#include "emulated-cuda.h"
#include "ggml-backend-impl.h"
#include "ggml-cpu.h"
#include "ggml-impl.h"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <utility>

namespace {

ggml_backend_dev_t device();

// Copies to the host happen as late as a stream may do them: when something waits for them.
using copies = std::vector<std::function<void()>>;

copies & copies_of(void * context) {
    return *static_cast<copies *>(context);
}

void complete(void * context) {
    for (const auto & copy : std::exchange(copies_of(context), {})) {
        copy();
    }
}

class capture_queue : public ggml_commitllm_queue {
  public:
    using ggml_commitllm_queue::ggml_commitllm_queue;

    void keep(emulated::quantised_input input) {
        if (offer(input.layout, input.words.data())) {
            held.push_back(std::move(input.words));
        }
    }

  private:
    void launch(const ggml_commitllm_taps & taps) override {
        std::for_each(taps.taps, taps.taps + taps.n, [](const ggml_commitllm_tap & tap) {
            for (int i = 0; i < tap.n_rows * tap.n_units; ++i) {
                ggml_commitllm_capture(tap, i / tap.n_units, i % tap.n_units);
            }
        });
        held.clear();
    }

    std::vector<std::vector<uint32_t>> held;
};

ggml_status compute(ggml_backend_t, ggml_cgraph * graph) {
    capture_queue queue(graph->nodes);
    for (int i = 0; i < graph->n_nodes; ++i) {
        ggml_tensor * node = graph->nodes[i];
        if (ggml_is_empty(node) || ggml_op_is_empty(node->op)) {
            continue;
        }
        queue.before(i);
        if (node->op == GGML_OP_MUL_MAT && ggml_is_quantized(node->src[0]->type)) {
            queue.keep(emulated::mul_mat(node));
        } else if (node->op == GGML_OP_RMS_NORM) {
            emulated::rms_norm(node);
        } else if (node->op == GGML_OP_GLU) {
            emulated::swiglu(node);
        } else if (node->op == GGML_OP_ROPE) {
            emulated::rope(node);
        } else if (node->op == GGML_OP_FLASH_ATTN_EXT) {
            emulated::flash_attention(node);
        } else {
            ggml_cgraph          alone = ggml_graph_view(graph, i, i + 1);
            ggml_cplan           plan  = ggml_graph_plan(&alone, 1, nullptr);
            std::vector<uint8_t> work(plan.work_size);
            plan.work_data = work.data();
            GGML_ASSERT(ggml_graph_compute(&alone, &plan) == GGML_STATUS_SUCCESS);
        }
    }
    queue.finish(graph->n_nodes);
    return GGML_STATUS_SUCCESS;
}

ggml_backend_t new_backend(ggml_backend_dev_t owner, const char *) {
    static ggml_guid guid = { 'e', 'm', 'u', 'l', 'a', 't', 'e', 'd' };

    ggml_backend_i calls = {};
    calls.get_name       = [](ggml_backend_t) { return "Emulated0"; };
    calls.free           = [](ggml_backend_t backend) {
        delete &copies_of(backend->context);
        delete backend;
    };
    calls.get_tensor_async = [](ggml_backend_t backend, const ggml_tensor * tensor, void * data, size_t offset, size_t size) {
        const auto copy = [=] { ggml_backend_tensor_get(tensor, data, offset, size); };
        // The next graph may overwrite its own tensors, and would be computed before a late copy.
        if (ggml_backend_buffer_get_usage(tensor->buffer) == GGML_BACKEND_BUFFER_USAGE_COMPUTE) {
            copy();
        } else {
            copies_of(backend->context).emplace_back(copy);
        }
    };
    calls.synchronize   = [](ggml_backend_t backend) { complete(backend->context); };
    calls.graph_compute = compute;
    calls.event_record  = [](ggml_backend_t backend, ggml_backend_event_t event) {
        copies_of(event->context) = std::exchange(copies_of(backend->context), {});
    };
    calls.event_wait = [](ggml_backend_t, ggml_backend_event_t event) { complete(event->context); };
    return new ggml_backend{ &guid, calls, owner, new copies };
}

ggml_backend_buffer_type_t buffer_type(ggml_backend_dev_t) {
    static ggml_backend_buffer_type type = [] {
        ggml_backend_buffer_type_i calls = {};
        calls.get_name                   = [](ggml_backend_buffer_type_t) { return "Emulated0"; };
        calls.get_alignment              = [](ggml_backend_buffer_type_t) { return size_t{ 64 }; };
        calls.alloc_buffer               = [](ggml_backend_buffer_type_t self, size_t size) {
            ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size);
            buffer->buft                 = self;
            return buffer;
        };
        return ggml_backend_buffer_type{ calls, device(), nullptr };
    }();
    return &type;
}

ggml_backend_dev_t device() {
    static ggml_backend_device self = [] {
        ggml_backend_device_i calls = {};
        calls.get_name              = [](ggml_backend_dev_t) { return "Emulated0"; };
        calls.get_description       = [](ggml_backend_dev_t) { return "CUDA's arithmetic on the CPU"; };
        calls.get_memory = [](ggml_backend_dev_t, size_t * free, size_t * total) { *free = *total = size_t{ 64 } << 30; };
        calls.get_type   = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_GPU; };
        calls.get_props  = [](ggml_backend_dev_t dev, ggml_backend_dev_props * props) {
            props->name        = ggml_backend_dev_name(dev);
            props->description = ggml_backend_dev_description(dev);
            props->type        = ggml_backend_dev_type(dev);
            ggml_backend_dev_memory(dev, &props->memory_free, &props->memory_total);
        };
        calls.init_backend         = new_backend;
        calls.get_buffer_type      = buffer_type;
        calls.get_host_buffer_type = [](ggml_backend_dev_t) { return ggml_backend_cpu_buffer_type(); };
        // Attention has no sinks here, and reads the whole cache.
        calls.supports_op = [](ggml_backend_dev_t, const ggml_tensor * op) {
            return op->op != GGML_OP_CUSTOM && (op->op != GGML_OP_FLASH_ATTN_EXT || (!op->src[4] && !op->src[5]));
        };
        calls.supports_buft = [](ggml_backend_dev_t dev, ggml_backend_buffer_type_t type) { return type == buffer_type(dev); };
        calls.offload_op    = [](ggml_backend_dev_t, const ggml_tensor * op) { return op->op != GGML_OP_GET_ROWS && ggml_nrows(op) >= 32; };
        calls.event_new     = [](ggml_backend_dev_t dev) { return new ggml_backend_event{ dev, new copies }; };
        calls.event_free    = [](ggml_backend_dev_t, ggml_backend_event_t event) {
            delete &copies_of(event->context);
            delete event;
        };
        calls.event_synchronize = [](ggml_backend_dev_t, ggml_backend_event_t event) { complete(event->context); };
        return ggml_backend_device{ calls, emulated_cuda_reg(), nullptr };
    }();
    return &self;
}

const char * refusal(ggml_backend_t) {
    return nullptr;
}

} // namespace

ggml_backend_reg_t emulated_cuda_reg() {
    static ggml_backend_reg self = [] {
        ggml_backend_reg_i calls = {};
        calls.get_name           = [](ggml_backend_reg_t) { return "Emulated"; };
        calls.get_device_count   = [](ggml_backend_reg_t) { return size_t{ 1 }; };
        calls.get_device         = [](ggml_backend_reg_t, size_t) { return device(); };
        calls.get_proc_address   = [](ggml_backend_reg_t, const char * name) {
            return strcmp(name, "ggml_backend_commitllm_refusal") == 0 ? reinterpret_cast<void *>(refusal) : nullptr;
        };
        return ggml_backend_reg{ GGML_BACKEND_API_VERSION, calls, nullptr };
    }();
    return &self;
}
