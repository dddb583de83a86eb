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

// patience stands in for the deadline of a caller who has none.
const patience = 30 * time.Second

var errBadReply = errors.New("the script's reply is malformed")

// batch is the operations of one round trip.
type batch []*operation

// script is one run of swap.lua.
type script struct {
	ops batch
	cmd *redis.Cmd
}

func (b batch) scripts(ctx context.Context, oneKeyEach, byHash bool) []script {
	size := len(b)
	if oneKeyEach {
		size = 1
	}
	scripts := make([]script, 0, len(b)/size)
	for ops := range slices.Chunk(b, size) {
		args := make([]any, 3+len(ops), 3+4*len(ops))
		args[0], args[1], args[2] = "eval", swapSource, len(ops)
		if byHash {
			args[0], args[1] = "evalsha", swapHash
		}
		for i, op := range ops {
			args[3+i] = op.key
			args = append(args, &op.old, &op.value, &op.millis)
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

func (b batch) writes() bool {
	return slices.ContainsFunc(b, func(op *operation) bool { return op.value != nil })
}

func (b batch) resends() bool {
	return slices.ContainsFunc(b, func(op *operation) bool { return op.resent })
}

// deadline is when the last of the callers gives up.
func (b batch) deadline() (last time.Time) {
	for _, op := range b {
		if op.deadline.IsZero() {
			return time.Now().Add(patience)
		}
		if op.deadline.After(last) {
			last = op.deadline
		}
	}
	return last
}

// context lets a round trip outlast its callers a little, so that a connection
// that is slow to open is there for the next.
func (b batch) context() (context.Context, context.CancelFunc) {
	return context.WithDeadline(context.Background(), b.deadline().Add(time.Second))
}

func (b batch) fail(failure result) {
	for _, op := range b {
		op.result = failure
	}
}

func (b batch) deliver() {
	for _, op := range b {
		op.done <- struct{}{}
	}
	clear(b)
}
