package redisstore

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/store"
)

// replicas decides how many replicas a node's writes wait for, and whether they got them.
type replicas struct {
	store *Store
	// wanted is how many the next write waits for. Unless the number is fixed it
	// is a guess, which judge checks against the report that comes with the write.
	wanted  atomic.Int64
	exist   atomic.Bool // so each write that waits needs a report
	missing atomic.Bool // so a write that waits would probably fail
	trial   interval    // between adds while they are missing
	recount interval    // between writes of the stored count

	mu sync.Mutex
	// sets has each primary that the client has reached lately, by its replication
	// ID. In a failover, some connections may lead to the old one and some to the new.
	sets map[string]*replicaSet
	last *replicaSet // the one that reported last
}

// wait is what a round trip found out about replicas.
type wait struct {
	start      time.Time
	wrote      bool  // it had a write that must reach replicas
	asked, got int64 // of WAIT
	err        error // the report's, or else WAIT's
	report     info  // the INFO that followed WAIT, if any
	count      storedCount
}

// judge returns the result of the round trip's writes that had to reach
// replicas. It has no error if they did.
func (r *replicas) judge(w wait) result {
	need, follows := demand{acks: w.asked}, r.store.ReplicaAcks == nil && w.report != nil
	if follows && (w.report["loading"] == "1" || isTrouble(w.err)) {
		r.exist.Store(true) // replicas can return only once it has loaded, so a hold must start no sooner
	} else if follows && w.report["role"] != "slave" {
		need = r.observe(w)
	} else if w.asked > 0 && (w.err == nil || isReply(w.err)) {
		r.missing.Store(w.got < w.asked)
	}
	cause, resend := w.err, false
	switch {
	case follows && w.report["role"] == "slave":
		cause, resend = errors.New("the server is no longer the primary"), true
	case need.left:
		cause = errors.New("a replica has left the primary, which may mean that a failover is under way")
	case follows && isDenial(w.err):
		r.store.warn("the Redis server has replicas but refuses WAIT, so a failover can let a call run twice; allow WAIT, or accept the risk with WithReplicaAcks(0)")
		return result{}
	case w.err != nil:
		resend = !isReply(w.err)
	case w.got < need.acks:
		cause, resend = fmt.Errorf("%d of %d replicas acknowledged it", w.got, need.acks), w.asked < need.acks
	default:
		return result{}
	}
	return result{err: fmt.Errorf("%w: %w", store.ErrUnreplicated, cause), inDoubt: true, resend: resend}
}

// observe takes in a report, and returns what the primary that made it demands.
func (r *replicas) observe(w wait) demand {
	// Some compatible servers count their replicas, but leave out or mask the offsets.
	hasOffsets := strings.Contains(w.report["slave0"], ",offset=") && (!w.wrote || w.report["master_repl_offset"] != "0")
	if w.report["connected_slaves"] != "0" && !hasOffsets {
		r.store.warn("the Redis server does not tell about its replicas, so a failover can let a call run twice; allow INFO, or set WithReplicaAcks")
	}
	online := onlineReplicas(w.report)
	count, counted := w.count.reconcile(w.report, len(online))
	r.mu.Lock()
	defer r.mu.Unlock()
	id, now := w.report["master_replid"], time.Now()
	set := r.sets[id]
	if set == nil {
		set = &replicaSet{members: map[string]member{}}
		// A primary that restarts has a new ID, and another once a replica returns.
		// Those that have not returned yet can still be promoted.
		if r.last != nil && !w.report.promoted() {
			set.expect(r.last.expected, r.last.expectedSince)
			set.expect(len(r.last.members), w.start)
		}
	}
	if count != set.lastCount {
		set.expect(counted, w.start)
	}
	stale := set.observe(w, online, now)
	r.sets[id], r.last, set.lastCount = set, set, cmp.Or(count, set.lastCount)
	maps.DeleteFunc(r.sets, func(_ string, s *replicaSet) bool { return now.Sub(s.reported) > time.Minute })
	need := set.demand()
	r.wanted.Store(need.acks + need.hoped)
	// A primary has a backlog from when a replica starts to sync until an hour after the last has left.
	r.exist.Store(len(set.members) > 0 || need.left || len(r.sets) > 1 || w.report["repl_backlog_active"] == "1")
	r.missing.Store(need.missing)
	if stale { // the replica may have left after all, so these writes are sent again for a newer report
		need.acks = max(need.acks, w.asked+1, w.got+1)
	}
	return need
}
