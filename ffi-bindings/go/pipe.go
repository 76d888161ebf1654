package commitllm

import (
	"bytes"
	"net/http"
	"sync"
)

// pipe is a response's body. Writing never waits, so a slow reader does not use up the audit window.
type pipe struct {
	changed *sync.Cond
	buffer  bytes.Buffer
	err     error
	onClose func()
}

func newPipe(onClose func()) *pipe {
	return &pipe{changed: sync.NewCond(&sync.Mutex{}), onClose: onClose}
}

func (p *pipe) change(change func()) {
	p.changed.L.Lock()
	defer p.changed.L.Unlock()
	if p.err == nil {
		change()
		p.changed.Broadcast()
	}
}

func (p *pipe) write(data []byte) { p.change(func() { p.buffer.Write(data) }) }

// end sets what Read gives after the last byte, unless that is set.
func (p *pipe) end(err error) { p.change(func() { p.err = err }) }

func (p *pipe) Read(buffer []byte) (int, error) {
	p.changed.L.Lock()
	defer p.changed.L.Unlock()
	for p.buffer.Len() == 0 {
		if p.err != nil {
			return 0, p.err
		}
		p.changed.Wait()
	}
	return p.buffer.Read(buffer)
}

func (p *pipe) Close() error {
	p.end(http.ErrBodyReadAfterClose)
	p.onClose()
	return nil
}
