package commitllm

import (
	"context"
	"errors"
	"io"
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"
)

func newClient(t *testing.T, config Config) (*http.Client, *Transport) {
	verifier := must(NewVerifier(must(os.ReadFile(given("KEY"))), Policy{}))
	defer verifier.Close()
	config.Verifiers = map[string]*Verifier{"tiny": verifier}
	if config.Directory == "" {
		config.Directory = t.TempDir()
	}
	transport := must(NewTransport(config))
	t.Cleanup(func() { transport.Close() })
	return &http.Client{Transport: transport}, transport
}

func request(ctx context.Context, server, settings string) *http.Request {
	body := `{"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "ignore_eos": true, "max_tokens": 5` + settings + "}"
	made := must(http.NewRequestWithContext(ctx, http.MethodPost, given(server)+"/v1/chat/completions", strings.NewReader(body)))
	made.Header.Set("Authorization", "Bearer secret")
	return made
}

func ask(client *http.Client, server, settings string) (*http.Response, string) {
	response := must(client.Do(request(context.Background(), server, settings)))
	defer response.Body.Close()
	return response, string(must(io.ReadAll(response.Body)))
}

func TestAnHonestProviderIsVerifiedFromManyGoroutines(t *testing.T) {
	for rate, verdict := range map[float64]string{1: "verified", AuditNone: "unaudited"} {
		client, _ := newClient(t, Config{AuditRate: rate})
		var group sync.WaitGroup
		for range 6 {
			group.Add(1)
			go func() {
				defer group.Done()
				response, _ := ask(client, "HONEST", "")
				_, stream := ask(client, "HONEST", `, "stream": true`)
				if response.Header.Get(VerdictHeader) != verdict || !strings.HasSuffix(stream, `"x-commitllm-verdict":"`+verdict+"\"}\n\ndata: [DONE]\n\n") {
					t.Error(response, stream)
				}
			}()
		}
		group.Wait()
	}
}

func TestACheatIsRefusedAcrossTransportsAndOtherProvidersAreNot(t *testing.T) {
	reports, directory := make(chan Report, 9), t.TempDir()
	client, _ := newClient(t, Config{AuditRate: 1, Directory: directory, OnReport: func(report Report) { reports <- report }})
	response, body := ask(client, "CHEAT", "")
	report := <-reports
	if response.StatusCode != 422 || response.Header.Get("x-should-retry") != "false" || report.Result != "rejected" || !report.Verdict.Evidence {
		t.Fatal(body)
	}
	must(os.Stat(report.Bundle))

	later, transport := newClient(t, Config{AuditRate: AuditNone, Directory: directory})
	if _, body := ask(later, "CHEAT", ""); !strings.Contains(body, "commitllm_refused") {
		t.Error(body)
	}
	if response, body := ask(later, "HONEST", ""); response.StatusCode != 200 {
		t.Error(body)
	}
	must(0, transport.Clear(given("CHEAT")))
	if _, stream := ask(client, "CHEAT", `, "stream": true`); !strings.Contains(stream, "commitllm_rejected") || strings.Contains(stream, `"length"`) {
		t.Error(stream)
	}
}

func TestCancellingGivesUnauditedAndABudgetIsKept(t *testing.T) {
	reports := make(chan Report, 9)
	client, transport := newClient(t, Config{AuditRate: 1, OnReport: func(report Report) { reports <- report }})
	ctx, cancel := context.WithCancel(context.Background())
	response := must(client.Do(request(ctx, "HONEST", `, "stream": true, "max_tokens": 4000`)))
	must(response.Body.Read(make([]byte, 1)))
	cancel()
	if _, err := io.ReadAll(response.Body); !errors.Is(err, context.Canceled) || (<-reports).Result != "unaudited" {
		t.Error(err)
	}
	if response := must(client.Post(given("HONEST")+"/v1/responses", "", nil)); response.StatusCode != 404 {
		t.Error(response)
	}
	transport.Close()
	if _, err := client.Do(request(context.Background(), "HONEST", "")); !errors.Is(err, ErrClosed) {
		t.Error(err)
	}

	frugal, _ := newClient(t, Config{AuditRate: AuditNone, ByteBudget: 1000})
	if response, body := ask(frugal, "HONEST", ""); response.StatusCode != 422 || !strings.Contains(body, "the budget is 1000") {
		t.Error(body)
	}
}
