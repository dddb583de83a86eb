package redisstore

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/store"
)

const (
	// maxAckWait bounds WAIT, which holds up the reads in its batch too.
	maxAckWait    = 5 * time.Second
	trialInterval = 250 * time.Millisecond
)

// node sends batches to one primary.
type node struct {
	client  *redis.Client        // nil for the node that stands for a whole cluster
	cluster *redis.ClusterClient // nil outside a cluster
	config  Config
	sender  func() redis.UniversalClient

	// trusted is false at first and after a network failure. Nothing is sent
	// then until a probe succeeds, so an outage leaves few writes in doubt.
	trusted   atomic.Bool
	checked   atomic.Bool // for eviction
	hasScript atomic.Bool
	// whole is set for a server known to hold every key. The keys of one script
	// must share a cluster slot, and a proxy may route by the first alone.
	whole atomic.Bool
	// nextTrial is set while replicas are missing: when to risk another add.
	nextTrial atomic.Pointer[time.Time]
}

func newNode(client *redis.Client, cluster *redis.ClusterClient, config Config) *node {
	n := &node{client: client, cluster: cluster, config: config}
	// Made at first use, so that it has the hooks added by then.
	n.sender = sync.OnceValue(func() redis.UniversalClient {
		if client == nil {
			return cluster
		}
		// The copy shares the client's connections and has options of its own.
		bounded := client.WithTimeout(max(0, client.Options().ReadTimeout))
		bounded.Options().WriteTimeout = max(0, client.Options().WriteTimeout)
		bounded.Options().ContextTimeoutEnabled = true
		return bounded
	})
	return n
}

// roams reports whether the node follows a cluster's redirects.
func (n *node) roams() bool { return n.client == nil }

// heedsDeadlines reports whether a caller may send for itself.
func (n *node) heedsDeadlines() bool { return !n.roams() && n.trusted.Load() }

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

func (n *node) probe(ctx context.Context) error {
	var err error
	switch {
	case n.roams():
	case n.checked.Load():
		if err = n.sender().Process(ctx, sendOnce{redis.NewCmd(ctx, "ping")}); isReply(err) {
			err = nil
		}
	default:
		var told bool
		told, err = checkEviction(ctx, n.sender(), n.config)
		n.whole.Store(told && n.cluster == nil)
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
func (n *node) send(ctx context.Context, b batch) {
	scripts := b.scripts(ctx, !n.whole.Load(), n.hasScript.Load() && !n.roams() && !b.resends())
	commands := make([]redis.Cmder, len(scripts), len(scripts)+1)
	for i, s := range scripts {
		if commands[i] = s.cmd; !n.roams() {
			commands[i] = sendOnce{s.cmd}
		}
	}
	var acks *redis.Cmd
	if n.config.ReplicaAcks > 0 && b.writes() {
		// Callers need time to hear that replicas are missing.
		wait := min(maxAckWait, time.Until(b.deadline())*3/4)
		acks = redis.NewCmd(ctx, "wait", n.config.ReplicaAcks, max(1, wait.Milliseconds()))
		commands = append(commands, acks)
	}
	// Each command carries its own error.
	if len(commands) == 1 {
		_ = n.sender().Process(ctx, commands[0])
	} else {
		pipe := n.sender().Pipeline()
		_ = pipe.BatchProcess(ctx, commands...)
		_, _ = pipe.Exec(ctx)
	}

	for _, s := range scripts {
		if err := s.read(); err != nil {
			s.ops.fail(n.diagnose(err))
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
	case n.roams():
		// The cluster client may have sent it more than once.
		return result{err: err, inDoubt: true}
	case redis.HasErrorPrefix(err, "NOSCRIPT"):
		n.hasScript.Store(false)
		return result{err: err, resend: true}
	case isReply(err) && strings.Contains(err.Error(), "CROSSSLOT"):
		n.whole.Store(false)
		return result{err: err, resend: true}
	case isReply(err):
		n.reloadLayout()
		return result{err: err, inDoubt: !isRefusal(err), resend: redis.IsReadOnlyError(err)}
	}
	n.suspect()
	unsent := errors.As(err, &dial) && dial.Op == "dial"
	return result{err: err, inDoubt: !unsent, resend: true}
}

// requireAcks fails b's writes unless enough replicas have them.
func (n *node) requireAcks(b batch, acks *redis.Cmd) {
	count, err := acks.Int()
	if err == nil && count >= n.config.ReplicaAcks {
		n.nextTrial.Store(nil)
		return
	}
	if err == nil || isReply(err) {
		n.nextTrial.CompareAndSwap(nil, new(time.Now().Add(trialInterval)))
	}
	if err == nil {
		err = fmt.Errorf("%d of %d replicas acknowledged it", count, n.config.ReplicaAcks)
	}
	err = fmt.Errorf("%w: %w", store.ErrUnreplicated, err)
	for _, op := range b {
		if op.swapped {
			op.result = result{err: err, inDoubt: true}
		}
	}
}

// refusesAdds is true while replicas are missing, but for an occasional trial.
// Each add that fails its WAIT must be cleaned up, and a flood of those would
// use up the guard's room for pending writes, which all nodes share.
func (n *node) refusesAdds() bool {
	next := n.nextTrial.Load()
	return next != nil && (time.Now().Before(*next) || !n.nextTrial.CompareAndSwap(next, new(time.Now().Add(trialInterval))))
}

// sendOnce turns off go-redis's resends for a command and its pipeline.
type sendOnce struct{ *redis.Cmd }

func (sendOnce) NoRetry() bool { return true }
