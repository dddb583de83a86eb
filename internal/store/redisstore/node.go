package redisstore

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
)

// maxAckWait bounds WAIT for an operation without a deadline.
const maxAckWait = time.Second

// node sends batches to one primary.
type node struct {
	client  redis.UniversalClient
	config  Config
	cluster *redis.ClusterClient // nil outside a cluster
	roams   bool                 // client is the cluster itself

	// trusted is false at first and after a network failure. Nothing is sent
	// then until a probe succeeds, so an outage leaves few writes in doubt.
	trusted   atomic.Bool
	checked   atomic.Bool // for eviction
	hasScript atomic.Bool
}

// suspect notes a network failure.
func (n *node) suspect() {
	n.trusted.Store(false)
	n.reloadLayout()
}

func (n *node) reloadLayout() {
	if n.cluster != nil {
		n.cluster.ReloadState(context.Background())
	}
}

func (n *node) probe() error {
	ctx := context.Background()
	var err error
	switch {
	case n.roams:
	case n.checked.Load() || n.config.AllowEviction:
		if err = n.client.Process(ctx, sendOnce{redis.NewCmd(ctx, "ping")}); isReply(err) {
			err = nil
		}
	default:
		err = checkEviction(ctx, n.client)
	}
	if err != nil {
		n.reloadLayout()
		return err
	}
	n.checked.Store(true)
	n.trusted.Store(true)
	return nil
}

// send makes one round trip and sets the result of each operation in b.
func (n *node) send(b *batch) {
	ctx := context.Background()
	pipe := n.client.Pipeline()
	// The keys of one script must share a cluster slot.
	scripts := b.scripts(ctx, n.cluster != nil, n.hasScript.Load() && !n.roams)
	for _, s := range scripts {
		var cmd redis.Cmder = sendOnce{s.cmd}
		if n.roams {
			cmd = s.cmd
		}
		_ = pipe.Process(ctx, cmd) // only queues
	}
	var acks *redis.Cmd
	if n.config.ReplicaAcks > 0 && b.writes() {
		acks = pipe.Do(ctx, "wait", n.config.ReplicaAcks, max(1, b.ackWait().Milliseconds()))
	}
	_, _ = pipe.Exec(ctx) // each command carries its own error

	for _, s := range scripts {
		if err := s.read(); err != nil {
			failure := n.diagnose(err)
			for _, op := range s.ops {
				op.result = failure
			}
		} else if !n.hasScript.Load() {
			n.hasScript.Store(true)
		}
	}
	if acks != nil {
		n.requireAcks(b, acks)
	}
}

// diagnose turns a script's error into the result of its operations.
func (n *node) diagnose(err error) result {
	var dial *net.OpError
	switch {
	case n.roams:
		// The cluster client may have sent it more than once.
		return result{err: err, inDoubt: true}
	case redis.HasErrorPrefix(err, "NOSCRIPT"):
		n.hasScript.Store(false)
		return result{err: err, resend: true}
	case isReply(err):
		n.reloadLayout()
		return result{err: err, resend: redis.IsReadOnlyError(err)}
	}
	n.suspect()
	unsent := errors.As(err, &dial) && dial.Op == "dial"
	return result{err: err, inDoubt: !unsent, resend: true}
}

// requireAcks fails b's writes unless enough replicas have them.
func (n *node) requireAcks(b *batch, acks *redis.Cmd) {
	count, err := acks.Int()
	if err == nil && count >= n.config.ReplicaAcks {
		return
	}
	if err == nil {
		err = fmt.Errorf("%d of %d replicas acknowledged the write", count, n.config.ReplicaAcks)
	}
	for _, op := range b.ops {
		if op.swapped {
			op.result = result{err: err, inDoubt: true}
		}
	}
}

// isReply reports whether err is the server's own answer.
func isReply(err error) bool {
	var reply redis.Error
	return errors.As(err, &reply)
}

// sendOnce turns off go-redis's resends for a command and its pipeline.
type sendOnce struct{ *redis.Cmd }

func (sendOnce) NoRetry() bool { return true }
