module commitllm

go 1.24
