package commitllm

/*
#include <commitllm.h>
ptrdiff_t commitllmRead(void *, uint8_t *, size_t);
*/
import "C"

import (
	"context"
	"encoding/json"
	"io"
	"runtime/cgo"
	"time"
	"unsafe"
)

// Route is an API that gives receipts.
type Route uint32

// The routes.
const (
	Chat       Route = C.CL_ROUTE_CHAT
	Completion Route = C.CL_ROUTE_COMPLETION
)

// Level says how much an audit opens.
type Level uint32

// The levels.
const (
	Routine Level = C.CL_AUDIT_ROUTINE
	Full    Level = C.CL_AUDIT_FULL
	Deep    Level = C.CL_AUDIT_DEEP
)

// Outcome is a verdict in a word.
type Outcome string

// Only Verified says anything about the weights.
const (
	Verified    Outcome = "verified"
	Unaudited   Outcome = "unaudited"
	Rejected    Outcome = "rejected"
	Unsupported Outcome = "unsupported"
)

// Verdict is what a check or an audit found.
type Verdict struct {
	Outcome Outcome `json:"verdict"`
	Code    string  `json:"code"`
	Message string  `json:"message"`
	// Text is the reply as it was received. Only Outcome says whether to believe it.
	Text     string `json:"text"`
	Position *int   `json:"position"`
	Layer    *int   `json:"layer"`
	// Evidence says whether the provider signed the opening that failed.
	Evidence bool   `json:"evidence"`
	Signer   string `json:"signer"`
	// JSON is all of it, as `commitllm verify --json` prints it.
	JSON json.RawMessage `json:"-"`
}

// UnmarshalJSON keeps the whole object beside its main fields.
func (v *Verdict) UnmarshalJSON(data []byte) error {
	type fields Verdict
	v.JSON = append([]byte(nil), data...)
	return json.Unmarshal(data, (*fields)(v))
}

// Policy is what a client demands beyond a right answer. Zero fields mean defaults.
type Policy struct {
	// Signer is the only signing key to accept.
	Signer *[32]byte
	// ChatTemplate is a provider's own template to expect, as Jinja source.
	ChatTemplate string
	// AllowProfile is a numerics profile to accept beside "ggml-cpu".
	AllowProfile string
	// AllowKVType is the coarsest KV cache to accept beyond "f16": "bf16", "q8_0" or "q4_0".
	AllowKVType string
	// MinWindow is the least time for which a receipt must stay open.
	MinWindow time.Duration
	// MinContext is the smallest context that may end a reply early.
	MinContext uint32
}

func (a *arguments) policy(p Policy) *C.cl_policy {
	policy := &C.cl_policy{
		size:               C.sizeof_cl_policy,
		chat_template:      a.optional(p.ChatTemplate),
		allow_profile:      a.optional(p.AllowProfile),
		allow_kv_type:      a.optional(p.AllowKVType),
		min_window_seconds: C.uint32_t(p.MinWindow / time.Second),
		min_context:        C.uint32_t(p.MinContext),
	}
	if p.Signer != nil {
		policy.signer = a.bytes(p.Signer[:])
	}
	return policy
}

// Exchange is a request and its whole response, as the client saw them.
type Exchange struct {
	Route             Route
	Request, Response []byte
	ReceivedAt        time.Time
}

func (a *arguments) exchange(e Exchange) *C.cl_exchange {
	return &C.cl_exchange{
		size:          C.sizeof_cl_exchange,
		route:         C.uint32_t(e.Route),
		request:       a.bytes(e.Request),
		request_size:  C.size_t(len(e.Request)),
		response:      a.bytes(e.Response),
		response_size: C.size_t(len(e.Response)),
		received_at:   C.uint64_t(e.ReceivedAt.Unix()),
	}
}

// Keygen makes count keys for a GGUF file in one pass over its weights. A provider who learns a key can forge
// openings for it, so give each install of an app its own.
func Keygen(modelPath string, count int) ([][]byte, error) {
	made := make([]C.cl_bytes, C.CL_MAX_KEYS)
	err := call(func(a *arguments) status { return C.cl_keygen_many(a.text(modelPath), C.size_t(count), &made[0]) })
	if err != nil {
		return nil, err
	}
	keys := make([][]byte, count)
	for i := range keys {
		keys[i] = take(&made[i])
	}
	return keys, nil
}

// Verifier checks the responses of one model.
type Verifier struct{ handle *handle[*C.cl_verifier] }

func newVerifier(create func(*arguments, **C.cl_verifier) status) (*Verifier, error) {
	var made *C.cl_verifier
	if err := call(func(a *arguments) status { return create(a, &made) }); err != nil {
		return nil, err
	}
	return &Verifier{own(made, func(v *C.cl_verifier) { C.cl_verifier_free(v) })}, nil
}

// NewVerifier makes a verifier from a key.
func NewVerifier(key []byte, policy Policy) (*Verifier, error) {
	return newVerifier(func(a *arguments, made **C.cl_verifier) status {
		return C.cl_verifier_from_key(a.bytes(key), C.size_t(len(key)), a.policy(policy), made)
	})
}

// NewVerifierFromModel makes a verifier that uses the weights, and needs no secret.
func NewVerifierFromModel(modelPath string, policy Policy) (*Verifier, error) {
	return newVerifier(func(a *arguments, made **C.cl_verifier) status {
		return C.cl_verifier_from_model(a.text(modelPath), a.policy(policy), made)
	})
}

// Close frees the verifier once the calls under way have ended.
func (v *Verifier) Close() error { return v.handle.close() }

// Prepare completes an OpenAI-style body with a nonce and every setting that it leaves open. POST the result.
func (v *Verifier) Prepare(route Route, body []byte) ([]byte, error) {
	var request C.cl_bytes
	err := v.handle.shared(func(a *arguments, verifier *C.cl_verifier) status {
		return C.cl_prepare(verifier, C.uint32_t(route), a.bytes(body), C.size_t(len(body)), &request)
	})
	return take(&request), err
}

func (v *Verifier) judge(function func(*arguments, *C.cl_verifier, *C.cl_verdict) status) (verdict Verdict, err error) {
	var found C.cl_verdict
	if err = v.handle.shared(func(a *arguments, verifier *C.cl_verifier) status { return function(a, verifier, &found) }); err == nil {
		err = verdict.UnmarshalJSON(take(&found.json))
	}
	return verdict, err
}

// Check holds a response to its receipt alone. At best that gives Unaudited.
func (v *Verifier) Check(exchange Exchange) (Verdict, error) {
	return v.judge(func(a *arguments, verifier *C.cl_verifier, verdict *C.cl_verdict) status {
		return C.cl_check(verifier, a.exchange(exchange), verdict)
	})
}

// Challenge draws the body to POST to /v1/commitllm/open.
func (v *Verifier) Challenge(exchange Exchange, level Level) ([]byte, error) {
	return v.challenge(exchange, level, 0, 0)
}

// ChallengeRange draws a deep challenge of the positions from start up to end.
func (v *Verifier) ChallengeRange(exchange Exchange, start, end uint32) ([]byte, error) {
	return v.challenge(exchange, Deep, start, end)
}

func (v *Verifier) challenge(exchange Exchange, level Level, start, end uint32) ([]byte, error) {
	var challenge C.cl_bytes
	err := v.handle.shared(func(a *arguments, verifier *C.cl_verifier) status {
		return C.cl_challenge(verifier, a.exchange(exchange), C.uint32_t(level), C.uint32_t(start), C.uint32_t(end), &challenge)
	})
	return take(&challenge), err
}

// OpeningSize is the most bytes that the opening for a challenge can have, within a few percent of its size.
func (v *Verifier) OpeningSize(exchange Exchange, challenge []byte) (uint64, error) {
	var size C.uint64_t
	err := v.handle.shared(func(a *arguments, verifier *C.cl_verifier) status {
		return C.cl_opening_size(verifier, a.exchange(exchange), a.bytes(challenge), C.size_t(len(challenge)), &size)
	})
	return uint64(size), err
}

// Verify checks a response and the opening that a challenge asked for. If none came, pass nil.
func (v *Verifier) Verify(exchange Exchange, challenge, opening []byte) (Verdict, error) {
	return v.judge(func(a *arguments, verifier *C.cl_verifier, verdict *C.cl_verdict) status {
		return C.cl_verify(verifier, a.exchange(exchange), a.bytes(challenge), C.size_t(len(challenge)), a.bytes(opening), C.size_t(len(opening)), verdict)
	})
}

type contextReader struct {
	ctx    context.Context
	source io.Reader
}

func (r contextReader) Read(buffer []byte) (int, error) {
	if err := r.ctx.Err(); err != nil {
		return 0, err
	}
	return r.source.Read(buffer)
}

// reading lends a reader to C for the time of a call.
func reading(source io.Reader, function func(C.cl_reader, unsafe.Pointer) status) status {
	lent := cgo.NewHandle(source)
	defer lent.Delete()
	return function(C.cl_reader(C.commitllmRead), unsafe.Pointer(&lent))
}

// VerifyStream is Verify for an opening too large to hold. If ctx ends first, it gives ctx's error and accuses nobody.
func (v *Verifier) VerifyStream(ctx context.Context, exchange Exchange, challenge []byte, opening io.Reader) (Verdict, error) {
	verdict, err := v.judge(func(a *arguments, verifier *C.cl_verifier, verdict *C.cl_verdict) status {
		return reading(contextReader{ctx, opening}, func(read C.cl_reader, source unsafe.Pointer) status {
			return C.cl_verify_stream(verifier, a.exchange(exchange), a.bytes(challenge), C.size_t(len(challenge)), read, source, verdict)
		})
	})
	if verdict.Outcome == Rejected && !verdict.Evidence && ctx.Err() != nil {
		return Verdict{}, ctx.Err()
	}
	return verdict, err
}
