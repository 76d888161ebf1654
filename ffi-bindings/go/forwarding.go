package commitllm

// #include <commitllm.h>
import "C"

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"
	"unsafe"
)

type action struct {
	kind                           uint32
	status                         int
	url                            string
	body, headers, release, report []byte
	delay, timeout                 time.Duration
}

func takeAction(a *C.cl_action) action {
	defer C.cl_action_free(a)
	return action{
		a.kind, int(a.status), string(view(a.url)), view(a.body), view(a.headers), view(a.release), view(a.report),
		time.Duration(a.delay_ms) * time.Millisecond, time.Duration(a.timeout_ms) * time.Millisecond,
	}
}

// forwarding carries out one call: the library decides, and this sends and receives.
type forwarding struct {
	*Transport
	call    *C.cl_call
	request *http.Request
	// head gets the application's response, or nil for an error, once.
	head     chan *http.Response
	hasBegun bool
	body     *pipe
	// The provider's headers that the application gets.
	headers http.Header
}

func (f *forwarding) post(ctx context.Context, target string, body []byte) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, target, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Host, request.Header = f.request.Host, f.request.Header.Clone()
	request.Header.Set("Content-Type", "application/json")
	request.Header.Del("Accept-Encoding")
	return f.base.RoundTrip(request)
}

// cause leaves out the URL, whose query may hold a secret.
func cause(err error) string {
	if withURL, ok := err.(*url.Error); ok {
		err = withURL.Err
	}
	if err == nil {
		return ""
	}
	return strings.ReplaceAll(err.Error(), "\x00", " ")
}

func (f *forwarding) begin(status int, headers map[string]string) {
	if f.hasBegun {
		return
	}
	for name, value := range headers {
		f.headers.Set(name, value)
	}
	f.hasBegun = true
	f.head <- &http.Response{
		Status: fmt.Sprint(status, " ", http.StatusText(status)), StatusCode: status, Proto: "HTTP/1.1", ProtoMajor: 1, ProtoMinor: 1,
		Header: f.headers, Body: f.body, ContentLength: -1,
	}
}

// relay sends the request and feeds its response to the library. broken is the provider's failure.
func (f *forwarding) relay(body []byte) (broken, err error) {
	response, broken := f.post(f.request.Context(), f.request.URL.String(), body)
	if broken != nil {
		return broken, nil
	}
	defer response.Body.Close()
	for name, values := range response.Header {
		if strings.HasPrefix(name, "Retry-After") || strings.HasPrefix(name, "X-Ratelimit-") || name == "X-Request-Id" {
			f.headers[name] = values
		}
	}
	var isStream C.bool
	err = call(func(*arguments) status {
		return C.cl_call_head(f.call, C.uint32_t(response.StatusCode), &isStream)
	})
	if isStream {
		f.begin(http.StatusOK, map[string]string{"Content-Type": "text/event-stream"})
	}
	for buffer, wantsMore := make([]byte, 1<<15), C.bool(true); err == nil && broken == nil && bool(wantsMore); {
		var count int
		var passed C.cl_bytes
		count, broken = response.Body.Read(buffer)
		err = call(func(a *arguments) status {
			return C.cl_call_feed(f.call, a.bytes(buffer), C.size_t(count), &passed, &wantsMore)
		})
		f.body.write(take(&passed))
	}
	if broken == io.EOF {
		broken = nil
	}
	return broken, err
}

func (f *forwarding) next(function func(*arguments, *C.cl_action) status) (action, error) {
	var next C.cl_action
	err := call(func(a *arguments) status { return function(a, &next) })
	return takeAction(&next), err
}

func (f *forwarding) send(body []byte) (action, error) {
	broken, err := f.relay(body)
	if err != nil {
		return action{}, err
	}
	if err := f.request.Context().Err(); err != nil && broken != nil {
		f.report(Report{Result: string(Unaudited), Message: "the application left before the receipt came"})
		return action{}, err
	}
	return f.next(func(a *arguments, next *C.cl_action) status {
		return C.cl_call_end(f.call, a.optional(cause(broken)), next)
	})
}

// audit is no part of the application's context, and ends early only with the transport.
func (f *forwarding) audit(attempt action) (action, error) {
	ctx, cancel := context.WithTimeout(f.life, attempt.delay+attempt.timeout)
	defer cancel()
	select {
	case <-time.After(attempt.delay):
	case <-ctx.Done():
	}
	var opening []byte
	response, missing := f.post(ctx, attempt.url, attempt.body)
	if missing == nil {
		defer response.Body.Close()
		if response.StatusCode != http.StatusOK {
			opening, _ = io.ReadAll(io.LimitReader(response.Body, 500))
			missing = fmt.Errorf("the server answered HTTP %d: %s", response.StatusCode, opening)
		}
	}
	if f.life.Err() != nil {
		return action{}, ErrClosed
	}
	return f.next(func(a *arguments, next *C.cl_action) status {
		if missing != nil {
			return C.cl_call_opening(f.call, nil, nil, a.text(cause(missing)), next)
		}
		return reading(response.Body, func(read C.cl_reader, source unsafe.Pointer) status {
			return C.cl_call_opening(f.call, read, source, nil, next)
		})
	})
}

func (f *forwarding) report(report Report) {
	if f.onReport != nil {
		f.onReport(report)
	}
}

func (f *forwarding) deliver(delivery action) error {
	var report Report
	var headers map[string]string
	if err := errors.Join(json.Unmarshal(delivery.report, &report), json.Unmarshal(delivery.headers, &headers)); err != nil {
		return err
	}
	f.report(report)
	f.body.write(delivery.body)
	f.body.end(io.EOF)
	f.begin(delivery.status, headers)
	if delivery.url != "" {
		ctx, cancel := context.WithTimeout(f.life, 10*time.Second)
		defer cancel()
		if response, err := f.post(ctx, delivery.url, delivery.release); err == nil {
			_, _ = io.CopyN(io.Discard, response.Body, 500)
			response.Body.Close()
		}
	}
	return nil
}

func (f *forwarding) run(next action, leave context.CancelFunc) {
	defer C.cl_call_free(f.call)
	defer context.AfterFunc(f.life, leave)()
	var err error
	f.headers = http.Header{}
	if next.kind == C.CL_SEND {
		next, err = f.send(next.body)
	}
	for err == nil && next.kind == C.CL_AUDIT {
		next, err = f.audit(next)
	}
	if err == nil {
		err = f.deliver(next)
	}
	f.body.end(err)
	if !f.hasBegun {
		f.head <- nil
	}
}
