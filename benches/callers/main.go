// Verifies the vector in a folder once for each line of input, and prints the seconds that it took.
package main

import (
	"bufio"
	"commitllm"
	"fmt"
	"os"
	"time"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func main() {
	read := func(name string) []byte { return must(os.ReadFile(os.Args[1] + "/" + name)) }
	var receivedAt int64
	must(fmt.Sscan(string(read("received_at")), &receivedAt))
	verifier, challenge, opening := must(commitllm.NewVerifier(read("key"), commitllm.Policy{})), read("challenge"), read("opening")
	exchange := commitllm.Exchange{Route: commitllm.Chat, Request: read("request"), Response: read("response"), ReceivedAt: time.Unix(receivedAt, 0)}
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		start := time.Now()
		verdict := must(verifier.Verify(exchange, challenge, opening))
		fmt.Println(verdict.Outcome, time.Since(start).Seconds())
	}
}
