// Takes the step that each line of input names on the vector in a folder, and prints the seconds that it took.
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
	key, body, challenge, opening := read("key"), read("body"), read("challenge"), read("opening")
	verifier := must(commitllm.NewVerifier(key, commitllm.Policy{}))
	exchange := commitllm.Exchange{Route: commitllm.Chat, Request: read("request"), Response: read("response"), ReceivedAt: time.Unix(receivedAt, 0)}
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		start := time.Now()
		holds := false
		switch lines.Text() {
		case "load":
			holds = must(commitllm.NewVerifier(key, commitllm.Policy{})).Close() == nil
		case "prepare":
			holds = len(must(verifier.Prepare(commitllm.Chat, body))) > 0
		case "check":
			holds = must(verifier.Check(exchange)).Outcome == commitllm.Unaudited
		default:
			holds = must(verifier.Verify(exchange, challenge, opening)).Outcome == commitllm.Verified
		}
		if !holds {
			panic(lines.Text())
		}
		fmt.Println(time.Since(start).Seconds())
	}
}
