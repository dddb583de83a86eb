package redisstore

import (
	"context"
	_ "embed"
	"errors"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/store"
)

//go:embed swap.lua
var swapSource string

var swapHash = redis.NewScript(swapSource).Hash()

// The PTTLs by which swap.lua reports no value.
const (
	ttlAbsent = -2
	ttlFailed = -3
)

var errBadReply = errors.New("the script's reply is malformed")

// batch is the operations of one round trip.
type batch struct {
	ops []*operation
}

// script is one run of swap.lua.
type script struct {
	ops []*operation
	cmd *redis.Cmd
}

func (b *batch) scripts(ctx context.Context, oneKeyEach, byHash bool) []script {
	size := len(b.ops)
	if oneKeyEach {
		size = 1
	}
	scripts := make([]script, 0, len(b.ops)/size)
	for ops := range slices.Chunk(b.ops, size) {
		args := make([]any, 3+len(ops), 3+4*len(ops))
		args[0], args[1], args[2] = "eval", swapSource, len(ops)
		if byHash {
			args[0], args[1] = "evalsha", swapHash
		}
		for i, op := range ops {
			args[3+i] = op.key
			args = append(args, op.old, op.value, op.millis)
		}
		cmd := redis.NewCmd(ctx, args...)
		cmd.SetFirstKeyPos(3)
		scripts = append(scripts, script{ops, cmd})
	}
	return scripts
}

// read sets each operation's result from the reply.
func (s script) read() error {
	reply, err := s.cmd.Slice()
	if err != nil {
		return err
	}
	if len(reply)%3 != 1 {
		return errBadReply
	}
	micros, _ := reply[0].(int64)
	for _, op := range s.ops {
		op.result = result{swapped: true}
	}
	for miss := range slices.Chunk(reply[1:], 3) {
		position, _ := miss[0].(int64)
		value, isText := miss[1].(string)
		ttl, isNumber := miss[2].(int64)
		if position < 1 || position > int64(len(s.ops)) || !isText || !isNumber {
			return errBadReply
		}
		r := result{entry: store.Entry{Now: time.UnixMicro(micros)}}
		switch ttl {
		case ttlFailed:
			r.err = errors.New(value)
		case ttlAbsent:
		default:
			r.entry.Value, r.entry.TTL = []byte(value), time.Duration(ttl)*time.Millisecond
		}
		s.ops[position-1].result = r
	}
	return nil
}

func (b *batch) writes() bool {
	return slices.ContainsFunc(b.ops, func(op *operation) bool { return op.value != nil })
}

// ackWait leaves the newest caller time to hear that replicas are missing.
func (b *batch) ackWait() time.Duration {
	deadline := b.ops[len(b.ops)-1].deadline
	if deadline.IsZero() {
		return maxAckWait
	}
	return min(maxAckWait, time.Until(deadline)*3/4)
}

// fail ends a batch that was not sent.
func (b *batch) fail(err error) {
	for _, op := range b.ops {
		op.result = result{err: err}
	}
	b.deliver()
}

func (b *batch) deliver() {
	for _, op := range b.ops {
		op.done <- struct{}{}
	}
	clear(b.ops)
	b.ops = b.ops[:0]
}
