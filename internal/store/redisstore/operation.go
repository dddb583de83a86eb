package redisstore

import (
	"bytes"
	"context"
	"errors"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/store"
	"github.com/idempotency/idempotency/internal/store/batcher"
)

// request is a swap, or a read when value is nil.
type request struct {
	key        string
	old, value argument
	millis     int64
	hints      *store.Hints
	via        command
	waits      bool // for replicas
	resent     bool // perhaps to a server that has restarted
	needsText  bool // its server lacked the script, as one shard behind a proxy may
	asking     bool // it follows an ASK redirect
}

// argument lets go-redis send bytes through a pointer, which allocates nothing.
type argument []byte

func (a *argument) MarshalBinary() ([]byte, error) { return *a, nil }

type result struct {
	entry   store.Entry
	err     error
	tooLong int // the length of a value that was left out of the reply
	swapped bool
	inDoubt bool // the failed write may be applied
	resend  bool // another try may succeed at once
}

// attempt is one try at a request.
type attempt struct {
	request
	result
	// Unless it goes by the script, these are its command.
	cmd  nativeCmd
	args [8]any
}

type operation = batcher.Op[attempt]

// spareOperations holds those that have been answered, and zeroed.
var spareOperations = sync.Pool{New: func() any { return new(operation) }}

// command is how a request is sent. The script can answer any request. The others
// cost the server far less, but answer only the usual case, and otherwise give errUnusual.
type command uint8

const (
	script     command = iota
	setNX              // adds a record
	setNXGet           // and shows a finished one; since Redis 7.0
	setIfEq            // replaces a record; since Redis 8.4 and Valkey 8.1
	setIfEqGet         // and shows what was there
	readStart          // shows that a record is finished, without the rest of it
)

var errUnusual = errors.New("there was no time to see what the name holds")

// cheapest returns the first command to try for req.
func (n *node) cheapest(req *request) command {
	newest := command(n.newestSet.Load())
	switch {
	case req.value == nil, n.replicas.missing.Load(): // WAIT then leaves no time for a second command
		return script
	case req.old != nil && newest == setIfEq && req.hints.IsDone(nil): // whatever is there would answer it
		return setIfEqGet
	case req.old != nil && newest == setIfEq:
		return setIfEq
	case req.old != nil || newest == script:
		return script
	case req.hints.Done == nil || req.hints.Large || req.hints.DoneSuffices && n.holdsBulky.Load():
		return setNX // GET would fetch a value of any length
	case newest >= setNXGet:
		return setNXGet
	}
	return script
}

// fallback returns the command to try after errUnusual.
func (r *request) fallback() command {
	if r.via == setNX && r.hints.DoneSuffices {
		return readStart
	}
	return script
}

// nativeCmd keeps a nil reply, which is the usual one, from being an error. go-redis
// would test that against each kind that it retries, which is slow.
type nativeCmd struct {
	redis.StringCmd
	sawNil bool
}

func (c *nativeCmd) SetErr(err error) {
	if errors.Is(err, redis.Nil) {
		c.sawNil, err = true, nil
	}
	c.StringCmd.SetErr(err)
}

// native returns the attempt's command, unless that is the script.
func (a *attempt) native(ctx context.Context) redis.Cmder {
	args := append(a.args[:0], "set", &a.key, &a.value, "px", &a.millis)
	switch a.via {
	case setNX:
		args = append(args, "nx")
	case setNXGet:
		args = append(args, "nx", "get")
	case setIfEq:
		args = append(args, "ifeq", &a.old)
	case setIfEqGet:
		args = append(args, "ifeq", &a.old, "get")
	default:
		args = append(args[:0], "getrange", &a.key, 0, len(a.hints.Done)-1)
	}
	a.cmd = nativeCmd{StringCmd: *redis.NewStringCmd(ctx, args...)}
	return &a.cmd
}

// readNative returns the result that a native command's reply stands for.
//
// Only a command that wrote counts as a swap. A resend that finds its own value
// goes on to the script, which writes it again: WAIT covers only what its own
// connection has written, and would otherwise vouch for a write that no replica has.
func (n *node) readNative(a *attempt) result {
	reply, err := a.cmd.Bytes()
	absent := a.cmd.sawNil && err == nil && len(reply) == 0 // unless a hook has sent the command again
	found, shows := err == nil && !absent, a.via != setNX && a.via != setIfEq
	switch {
	case absent && a.via == setNXGet, found && !shows && string(reply) == "OK", found && a.via == setIfEqGet && bytes.Equal(reply, a.old):
		return result{swapped: true}
	case found && shows && a.hints.IsDone(reply) && !bytes.Equal(reply, a.value):
		return result{entry: store.Entry{Value: reply}}
	case err == nil || hasPrefix(err, "WRONGTYPE", "OOM") || a.via == readStart && isDenial(err):
		return result{err: errUnusual} // a full server's script still answers duplicates
	case hasPrefix(err, "ERR"): // a proxy or an older server, which the next inspection may find replaced
		n.newestSet.Store(uint32(script))
	}
	return n.diagnose(err)
}
