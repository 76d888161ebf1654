// Asks a server and audits its answer: go run . KEY URL
package main

import (
	"commitllm"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"strings"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	verifier := must(commitllm.NewVerifier(must(os.ReadFile(os.Args[1])), commitllm.Policy{}))
	transport := must(commitllm.NewTransport(commitllm.Config{Verifiers: map[string]*commitllm.Verifier{"": verifier}, AuditRate: 1}))
	defer transport.Close()

	client := &http.Client{Transport: transport} // any OpenAI SDK takes this
	body := `{"messages": [{"role": "user", "content": "Name a river."}], "max_tokens": 20}`
	response := must(client.Post(os.Args[2]+"/v1/chat/completions", "application/json", strings.NewReader(body)))
	defer response.Body.Close()
	fmt.Printf("%s\n%s\n", response.Header.Get(commitllm.VerdictHeader), must(io.ReadAll(response.Body)))
}
