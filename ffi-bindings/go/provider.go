//go:build !commitllm_verify_only

package commitllm

// #include <commitllm.h>
import "C"

import (
	"io"
	"time"
	"unsafe"
)

// ProviderConfig says how a [Provider] is set up. Zero fields mean the defaults of cl_provider_config.
type ProviderConfig struct {
	ModelPath, Directory             string
	ModelName, ChatTemplate, Profile string
	RingBytes                        uint64
	Window                           time.Duration
	Context                          uint32
}

// Provider is an engine's side: it records traces, commits to them and opens them.
type Provider struct{ handle *handle[*C.cl_provider] }

// NewProvider reads the model and takes the directory.
func NewProvider(config ProviderConfig) (*Provider, error) {
	var made *C.cl_provider
	err := call(func(a *arguments) status {
		return C.cl_provider_new(&C.cl_provider_config{
			size:           C.sizeof_cl_provider_config,
			model_path:     a.text(config.ModelPath),
			directory:      a.text(config.Directory),
			model_name:     a.optional(config.ModelName),
			chat_template:  a.optional(config.ChatTemplate),
			profile:        a.optional(config.Profile),
			ring_bytes:     C.uint64_t(config.RingBytes),
			window_seconds: C.uint32_t(config.Window / time.Second),
			context:        C.uint32_t(config.Context),
		}, &made)
	})
	if err != nil {
		return nil, err
	}
	return &Provider{own(made, func(p *C.cl_provider) { C.cl_provider_free(p) })}, nil
}

// Close frees the provider. Its requests, batches and openings stay usable.
func (p *Provider) Close() error { return p.handle.close() }

// Matmul says what the hooks want of one weight tensor. The fields are those of cl_matmul.
type Matmul struct {
	Layer, Matrix, First, Input, RecordSize uint32
	WantsResidual                           bool
}

// FindMatmul looks up a weight tensor by its name in the model file.
func (p *Provider) FindMatmul(tensor string) (Matmul, error) {
	var m C.cl_matmul
	err := p.handle.shared(func(a *arguments, provider *C.cl_provider) status {
		return C.cl_find_matmul(provider, a.text(tensor), &m)
	})
	return Matmul{uint32(m.layer), uint32(m.matrix), uint32(m.first), uint32(m.input), uint32(m.record_size), bool(m.wants_residual)}, err
}

// Request is one choice of a request that gets a receipt.
type Request struct {
	handle *handle[*C.cl_request]
	// Prompt has the tokens to evaluate.
	Prompt []uint32
	// Choices is how many the request has.
	Choices int
	// Stream says whether the response is text/event-stream.
	Stream bool
}

func ownRequest(made *C.cl_request, err error) (*Request, error) {
	if made == nil {
		return nil, err
	}
	var info C.cl_request_info
	handle := own(made, func(r *C.cl_request) { C.cl_request_free(r) })
	err = handle.shared(func(_ *arguments, request *C.cl_request) status { return C.cl_request_describe(request, &info) })
	prompt := append([]uint32(nil), unsafe.Slice((*uint32)(info.prompt), info.prompt_length)...)
	return &Request{handle, prompt, int(info.choices), bool(info.stream)}, err
}

// Accept parses a body and gives its first choice, or nil if it asks for no receipt.
func (p *Provider) Accept(route Route, body []byte) (*Request, error) {
	var made *C.cl_request
	err := p.handle.shared(func(a *arguments, provider *C.cl_provider) status {
		return C.cl_request_new(provider, C.uint32_t(route), a.bytes(body), C.size_t(len(body)), &made)
	})
	return ownRequest(made, err)
}

// Choice gives another choice of the same request. The receipt needs each of them, once.
func (r *Request) Choice(index int) (*Request, error) {
	var made *C.cl_request
	err := r.handle.shared(func(_ *arguments, request *C.cl_request) status {
		return C.cl_request_choice(request, C.uint32_t(index), &made)
	})
	return ownRequest(made, err)
}

// Close stops tracing the request's sequence. Its receipt can still be opened.
func (r *Request) Close() error { return r.handle.close() }

// Start begins to trace a sequence, whose cache may hold some positions of an earlier trace. It returns how many of
// those the engine keeps.
func (r *Request) Start(sequence int32, cachedTrace uint64, cachedPositions uint32) (uint32, error) {
	var reused C.uint32_t
	err := r.handle.exclusive(func(_ *arguments, request *C.cl_request) status {
		return C.cl_request_start(request, C.int32_t(sequence), C.uint64_t(cachedTrace), C.uint32_t(cachedPositions), &reused)
	})
	return uint32(reused), err
}

// Step is what came of one set of logits.
type Step struct {
	Token uint32
	// Done says that Commit is next.
	Done bool
	// Chunk is to be sent to the client now.
	Chunk []byte
}

// Sample draws the next token, in place of the engine's own sampler.
func (r *Request) Sample(logits []float32) (Step, error) {
	var step C.cl_step
	err := r.handle.exclusive(func(_ *arguments, request *C.cl_request) status {
		return C.cl_sample(request, (*C.float)(unsafe.SliceData(logits)), C.size_t(len(logits)), &step)
	})
	return Step{uint32(step.token), bool(step.done), take(&step.chunk)}, err
}

// Commit seals the trace, and gives its id and the rest of the response, with the signed receipt.
func (r *Request) Commit() (trace uint64, rest []byte, err error) {
	var response C.cl_bytes
	err = r.handle.exclusive(func(_ *arguments, request *C.cl_request) status {
		return C.cl_commit(request, nil, (*C.uint64_t)(&trace), &response)
	})
	return trace, take(&response), err
}

// Row says what one row of a batch is.
type Row struct {
	Sequence        int32
	Position, Token uint32
}

func rowsOf(rows []Row) *C.cl_row { return (*C.cl_row)(unsafe.Pointer(unsafe.SliceData(rows))) }

// Batch has the hooks of one forward pass.
type Batch struct{ handle *handle[*C.cl_batch] }

// Begin announces a forward pass. It gives nil if no row is traced.
func (p *Provider) Begin(rows []Row) (*Batch, error) {
	var made *C.cl_batch
	err := p.handle.shared(func(_ *arguments, provider *C.cl_provider) status {
		return C.cl_batch_begin(provider, rowsOf(rows), C.size_t(len(rows)), &made)
	})
	if made == nil {
		return nil, err
	}
	return &Batch{own(made, func(b *C.cl_batch) { C.cl_batch_end(b, false) })}, nil
}

// Matmul records a matmul's input, as the kernel's own quantiser makes it.
func (b *Batch) Matmul(matmul Matmul, rows []Row, input []byte) error {
	return b.handle.shared(func(a *arguments, batch *C.cl_batch) status {
		return C.cl_trace_matmul(batch, C.uint32_t(matmul.Layer), C.uint32_t(matmul.Matrix), rowsOf(rows), C.size_t(len(rows)), unsafe.Pointer(a.bytes(input)), C.size_t(len(input)))
	})
}

// Attention records a layer's new K and V, as the f16 bits that the cache holds.
func (b *Batch) Attention(layer uint32, rows []Row, keys, values []uint16) error {
	if len(keys) != len(values) {
		return failure{ErrArgument, "keys and values differ in length"}
	}
	return b.handle.shared(func(_ *arguments, batch *C.cl_batch) status {
		k, v := (*C.uint16_t)(unsafe.SliceData(keys)), (*C.uint16_t)(unsafe.SliceData(values))
		return C.cl_trace_attention(batch, C.uint32_t(layer), rowsOf(rows), C.size_t(len(rows)), k, v, C.size_t(len(keys)))
	})
}

// Residual records the residual that enters a layer, or the final norm.
func (b *Batch) Residual(layer uint32, rows []Row, values []float32) error {
	return b.handle.shared(func(_ *arguments, batch *C.cl_batch) status {
		return C.cl_trace_residual(batch, C.uint32_t(layer), rowsOf(rows), C.size_t(len(rows)), (*C.float)(unsafe.SliceData(values)), C.size_t(len(values)))
	})
}

// End ends the pass. Unless it was computed, its traces break.
func (b *Batch) End(computed bool) error {
	return b.handle.end(func(batch *C.cl_batch) { C.cl_batch_end(batch, C.bool(computed)) })
}

type opening struct {
	handle *handle[*C.cl_opening]
	rest   []byte
}

// Open accepts the body of an audit request, and gives the body of the answer.
func (p *Provider) Open(challenge []byte) (io.ReadCloser, error) {
	var made *C.cl_opening
	err := p.handle.shared(func(a *arguments, provider *C.cl_provider) status {
		return C.cl_open(provider, a.bytes(challenge), C.size_t(len(challenge)), &made)
	})
	if err != nil {
		return nil, err
	}
	return &opening{handle: own(made, func(o *C.cl_opening) { C.cl_opening_free(o) })}, nil
}

func (o *opening) Read(buffer []byte) (count int, err error) {
	err = o.handle.exclusive(func(_ *arguments, opening *C.cl_opening) status {
		code := status(C.CL_OK)
		if len(o.rest) == 0 {
			var piece C.cl_bytes
			code = C.cl_opening_next(opening, &piece)
			o.rest = take(&piece)
		}
		count = copy(buffer, o.rest)
		o.rest = o.rest[count:]
		return code
	})
	if err == nil && count == 0 && len(buffer) > 0 {
		err = io.EOF
	}
	return count, err
}

func (o *opening) Close() error { return o.handle.close() }
