package commitllm

// #include <commitllm.h>
import "C"

import (
	"context"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"unsafe"
)

// VerdictHeader is on each delivered response, and a field of a stream's last chunk: "verified" or "unaudited".
const VerdictHeader = "x-commitllm-verdict"

// AuditNone is the AuditRate at which only receipts are checked.
const AuditNone = -1

// Config says how a [Transport] audits. Zero fields mean defaults.
type Config struct {
	// Verifiers has one for each "model" that requests name. That under "" serves all others.
	Verifiers map[string]*Verifier
	// Directory holds providers' signing keys and standing, and the bundles of rejections.
	// Default: commitllm in [os.UserConfigDir].
	Directory string
	// AuditRate is the share of responses to audit. Default: 0.05.
	AuditRate float64
	// Level says how much an audit opens. Default: Routine.
	Level Level
	// Hold makes streamed text wait for the verdict too.
	Hold bool
	// ByteBudget is the largest opening to fetch. A response whose routine audit would be larger is unsupported.
	ByteBudget uint64
	// Base sends the requests. Default: [http.DefaultTransport].
	Base http.RoundTripper
	// OnReport hears what came of each call, before the application does. It may be called from many goroutines.
	OnReport func(Report)
}

// Report is the record of a call.
type Report struct {
	// Result is an [Outcome], or "aborted" if the provider broke off its reply, "refused" if it was caught earlier,
	// or "failed".
	Result   string   `json:"result"`
	Message  string   `json:"message"`
	Provider string   `json:"provider"`
	Verdict  *Verdict `json:"verdict"`
	// Bundle is the file in which a rejection is saved.
	Bundle string `json:"bundle"`
}

// Transport gives any OpenAI client what `commitllm proxy` gives, for any number of providers. A response that is
// rejected or unsupported becomes HTTP 422, or an error event that ends its stream.
type Transport struct {
	handle   *handle[*C.cl_client]
	base     http.RoundTripper
	onReport func(Report)
	// Audits go on when their application has left, and end with this.
	life context.Context
	stop context.CancelFunc
}

// NewTransport makes a transport. It keeps its own share of the verifiers, so they may be closed.
func NewTransport(config Config) (*Transport, error) {
	if config.Directory == "" {
		usual, err := os.UserConfigDir()
		if err != nil {
			return nil, err
		}
		config.Directory = filepath.Join(usual, "commitllm")
	}
	held := map[*Verifier]bool{}
	for _, verifier := range config.Verifiers {
		if verifier != nil && !held[verifier] {
			held[verifier] = true
			verifier.handle.lock.RLock()
			defer verifier.handle.lock.RUnlock()
		}
		if verifier == nil || verifier.handle.isClosed {
			return nil, ErrClosed
		}
	}
	var made *C.cl_client
	err := call(func(a *arguments) status {
		var models []C.cl_client_model
		for name, verifier := range config.Verifiers {
			models = append(models, C.cl_client_model{name: a.text(name), verifier: verifier.handle.pointer})
		}
		settings := C.cl_client_config{
			size:        C.sizeof_cl_client_config,
			directory:   a.text(config.Directory),
			audit_rate:  C.double(config.AuditRate),
			byte_budget: C.uint64_t(config.ByteBudget),
			level:       C.uint32_t(config.Level),
			hold:        C.bool(config.Hold),
		}
		return C.cl_client_new(&settings, unsafe.SliceData(models), C.size_t(len(models)), &made)
	})
	if err != nil {
		return nil, err
	}
	t := &Transport{handle: own(made, func(c *C.cl_client) { C.cl_client_free(c) }), base: config.Base, onReport: config.OnReport}
	if t.base == nil {
		t.base = http.DefaultTransport
	}
	t.life, t.stop = context.WithCancel(context.Background())
	return t, nil
}

// Close ends the calls and audits under way, which accuses nobody.
func (t *Transport) Close() error {
	t.stop()
	return t.handle.close()
}

// Clear forgets a provider's refusal and its signing key.
func (t *Transport) Clear(url string) error {
	return t.handle.shared(func(a *arguments, client *C.cl_client) status { return C.cl_client_clear(client, a.text(url)) })
}

// RoundTrip implements [http.RoundTripper].
func (t *Transport) RoundTrip(request *http.Request) (*http.Response, error) {
	var body []byte
	if request.Body != nil {
		var err error
		body, err = io.ReadAll(request.Body)
		if request.Body.Close(); err != nil {
			return nil, err
		}
	}
	var begun *C.cl_call
	var first C.cl_action
	err := t.handle.shared(func(a *arguments, client *C.cl_client) status {
		return C.cl_call_new(client, a.text(request.Method), a.text(request.URL.String()), a.bytes(body), C.size_t(len(body)), &begun, &first)
	})
	if err != nil {
		return nil, err
	}
	next := takeAction(&first)
	if next.kind == C.CL_PASS {
		passed := request.Clone(request.Context())
		passed.Body, passed.ContentLength = nil, 0
		return t.base.RoundTrip(passed)
	}

	ctx, leave := context.WithCancel(request.Context())
	f := &forwarding{Transport: t, call: begun, request: request.Clone(ctx), body: newPipe(leave), head: make(chan *http.Response, 1)}
	go f.run(next, leave)
	select {
	case response := <-f.head:
		if response == nil {
			return nil, f.body.err
		}
		context.AfterFunc(ctx, func() { f.body.end(ctx.Err()) })
		response.Request = request
		return response, nil
	case <-ctx.Done():
		if t.life.Err() != nil {
			return nil, ErrClosed
		}
		return nil, ctx.Err()
	}
}
