package commitllm

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// given is something that `make test` sets up: tests/suite/bindings.rs says what.
func given(name string) string {
	value := os.Getenv("COMMITLLM_" + name)
	if value == "" {
		panic("COMMITLLM_" + name + " is not set: run these through `make test`")
	}
	return value
}

type vector struct {
	verifier                     *Verifier
	exchange                     Exchange
	challenge, opening, expected []byte
}

func readVector(folder string) vector {
	read := func(name string) []byte { return must(os.ReadFile(filepath.Join(folder, name))) }
	var receivedAt int64
	must(fmt.Sscan(string(read("received_at")), &receivedAt))
	exchange := Exchange{Chat, read("request"), read("response"), time.Unix(receivedAt, 0)}
	return vector{must(NewVerifier(read("key"), Policy{AllowProfile: "ggml-cuda"})), exchange, read("challenge"), read("opening"), read("verdict")}
}

func TestFrozenVectorsGiveRustsVerdictsFromManyGoroutines(t *testing.T) {
	folders := must(filepath.Glob(given("VECTORS") + "/*"))
	if len(folders) < 3 {
		t.Fatal(folders)
	}
	var group sync.WaitGroup
	for _, folder := range folders {
		v := readVector(folder)
		for range 4 {
			group.Add(1)
			go func() {
				defer group.Done()
				whole := must(v.verifier.Verify(v.exchange, v.challenge, v.opening))
				streamed := must(v.verifier.VerifyStream(context.Background(), v.exchange, v.challenge, bytes.NewReader(v.opening)))
				size := must(v.verifier.OpeningSize(v.exchange, v.challenge))
				if !bytes.Equal(whole.JSON, v.expected) || !bytes.Equal(streamed.JSON, v.expected) || size < uint64(len(v.opening)) {
					t.Errorf("%s: %d bytes, %s", folder, size, whole.JSON)
				}
			}()
		}
	}
	group.Wait()
}

func TestErrorsNameTheirCauseAndCancellingAccusesNobody(t *testing.T) {
	v := readVector(given("VECTORS") + "/honest")
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	_, cancelled := v.verifier.VerifyStream(ctx, v.exchange, v.challenge, bytes.NewReader(v.opening))
	_, invalid := NewVerifier([]byte("GGUF"), Policy{})
	_, unsupported := v.verifier.Prepare(Chat, []byte(`{"messages": [], "mirostat": 2}`))
	_, late := v.verifier.Challenge(v.exchange, Routine)
	_, none := Keygen(given("BLANK"), 0)
	if missing := must(v.verifier.Verify(v.exchange, v.challenge, nil)); missing.Outcome != Rejected || missing.Code != "no_opening" {
		t.Error(missing)
	}
	v.verifier.Close()
	_, closed := v.verifier.Check(v.exchange)
	for err, kind := range map[error]error{cancelled: context.Canceled, invalid: ErrInvalid, unsupported: ErrUnsupported, late: ErrNotFound, none: ErrArgument, closed: ErrClosed} {
		if !errors.Is(err, kind) {
			t.Errorf("%v is not %v", err, kind)
		}
	}
	if invalid.Error() != "commitllm: expected a verifier key, but this is a GGUF model" {
		t.Error(invalid)
	}
}

// Every activation of the model is zero.
func TestCommitAndOpen(t *testing.T) {
	keys := must(Keygen(given("BLANK"), 2))
	provider := must(NewProvider(ProviderConfig{ModelPath: given("BLANK"), Directory: t.TempDir(), RingBytes: 4 << 20}))
	defer provider.Close()
	body := must(must(NewVerifier(keys[0], Policy{})).Prepare(Completion, []byte(`{"prompt": [5, 6, 7], "max_tokens": 1}`)))
	request := must(provider.Accept(Completion, body))
	defer request.Close()
	must(request.Start(0, 0, 0))
	var rows []Row
	for position, token := range request.Prompt {
		rows = append(rows, Row{0, uint32(position), token})
	}
	batch := must(provider.Begin(rows))
	hook := func(tensor string, columns int) {
		matmul := must(provider.FindMatmul(tensor))
		must(0, batch.Matmul(matmul, rows, make([]byte, 3*columns/32*34)))
		if matmul.WantsResidual {
			must(0, batch.Residual(matmul.Layer, rows, make([]float32, 3*256)))
		}
	}
	for layer := range uint32(5) {
		for name, columns := range map[string]int{"attn_q": 256, "attn_output": 256, "ffn_gate": 256, "ffn_down": 512} {
			hook(fmt.Sprintf("blk.%d.%s.weight", layer, name), columns)
		}
		must(0, batch.Attention(layer, rows, make([]uint16, 3*128), make([]uint16, 3*128)))
	}
	hook("output.weight", 256)
	must(0, batch.End(true))
	step := must(request.Sample(make([]float32, 32000)))
	_, response, err := request.Commit()
	if !step.Done || err != nil || !json.Valid(response) || bytes.Equal(keys[0], keys[1]) {
		t.Fatal(step, err)
	}
	for _, key := range keys {
		verifier, exchange := must(NewVerifier(key, Policy{})), Exchange{Completion, body, response, time.Now()}
		challenge := must(verifier.Challenge(exchange, Deep))
		opening := must(provider.Open(challenge))
		if verdict := must(verifier.Verify(exchange, challenge, must(io.ReadAll(opening)))); verdict.Outcome != Verified {
			t.Error(verdict.Message)
		}
		opening.Close()
	}
}
