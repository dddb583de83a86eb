package engine

import (
	"errors"
	"time"

	"github.com/idempotency/idempotency/internal/record"
	"github.com/idempotency/idempotency/internal/store"
)

const (
	firstPoll = 2 * time.Millisecond
	lastPoll  = 50 * time.Millisecond
	// maxSwaps bounds a run of swaps that each lose to another writer.
	maxSwaps = 64
	// lockRetention is how long a free lock keeps its record.
	lockRetention = time.Minute
)

var errBacklog = errors.New("too many records are waiting to be written")

// Claim claims a key, or says why not. It waits out a running claim for as
// long as the work's terms allow.
func (w *Work) Claim(req Request) (result Result) {
	room, hasTurn := w.engine.rooms.enter(req.Name)
	defer func() {
		if result.Claim == nil {
			room.leave(hasTurn)
		}
	}()
	if !hasTurn {
		result, hasTurn = w.follow(&req, room)
	}
	if result.Verdict == Won {
		result = w.lead(&req, room)
	}
	if result.Verdict == StoreDown {
		w.noteFailure(result.Err)
	}
	return result
}

// Lock claims a resource: a claim with no outcome, free again once it lapses.
// End releases it.
func (w *Work) Lock(name string) Result {
	result := w.Claim(Request{Name: name, Retention: lockRetention, TakeOver: true, lock: true})
	if result.Claim != nil {
		w.locks = append(w.locks, result.Claim)
	}
	return result
}

// follow waits in line. The verdict Won says that req is still unanswered, and
// has the turn.
func (w *Work) follow(req *Request, room *room) (result Result, hasTurn bool) {
	start := time.Now()
	defer func() { w.Waited += time.Since(start) }()
	patience := time.NewTimer(w.terms.WaitUntil.Sub(start))
	defer patience.Stop()
	// Of what was seen before this call came, only "running" is kept fresh.
	outdated, _ := room.state()
	for {
		seen, changed := room.watch()
		var timeUp <-chan time.Time
		if seen != nil && (seen != outdated || seen.running()) {
			if seen.running() {
				timeUp, w.Contended = patience.C, true
				if req.judge(seen) == Reused {
					// That claim may just have been released.
					seen = w.read(req)
				}
			}
			if verdict := req.judge(seen); verdict != Won && verdict != Running {
				return seen.result(verdict), hasTurn
			}
		}
		if hasTurn {
			return Result{Verdict: Won}, true
		}
		select {
		case <-room.turn:
			hasTurn = true
		case <-changed:
		case <-timeUp:
			return Result{Verdict: Running}, false
		case <-w.caller.Done():
			return Result{Verdict: CallerLeft, Err: w.caller.Err()}, false
		}
	}
}

// lead talks to the store until req has its verdict.
func (w *Work) lead(req *Request, room *room) Result {
	seen := w.firstSight(req, room)
	for swaps, settled := 0, false; swaps < maxSwaps; {
		if !settled && seen.record.State == record.Claimed && !seen.running() && w.engine.recovering() {
			// After an outage, a claim's owner needs a moment to be heard again.
			settled, w.Contended = true, true
			if w.sleep(min(recoveryTime, time.Until(w.terms.WaitUntil))) {
				seen = w.read(req)
			}
		}
		verdict := req.judge(seen)
		if verdict == Won {
			var result Result
			if result, seen = w.try(req, room, seen); seen == nil {
				return result
			}
			swaps++
			continue
		}
		room.publish(seen)
		if verdict != Running {
			return seen.result(verdict)
		}
		w.Contended, swaps = true, 0
		if result, over := w.awaitPoll(room); over {
			return result
		}
		seen = w.read(req)
	}
	return Result{Verdict: Running}
}

// nothing is the guess that lets a new key be claimed in one round trip.
var nothing sight

func (w *Work) firstSight(req *Request, room *room) *sight {
	latest, pending := room.state()
	if pending != nil {
		// Until it lands, the store tells a story that this process knows is old.
		w.Contended = w.Contended || pending.kind == finishes
		if err := pending.attempt(); err != nil {
			return &sight{err: err}
		}
	}
	if latest != nil && req.judge(latest) == Running && room.nextPoll.After(time.Now()) {
		return latest
	}
	if req.NeedsToken || req.lock || w.engine.backlogged() {
		return w.read(req)
	}
	return &nothing
}

// try swaps a claim in for what was seen. It returns either a result, or what
// it found in the way.
func (w *Work) try(req *Request, room *room, seen *sight) (Result, *sight) {
	e := w.engine
	switch {
	case w.caller.Err() != nil:
		return Result{Verdict: CallerLeft, Err: w.caller.Err()}, nil
	case e.closed.Load():
		return Result{Verdict: StoreDown, Err: ErrClosed}, nil
	case e.backlogged():
		// Refusing here means that no write is ever dropped for lack of room.
		return Result{}, &sight{err: errBacklog}
	}
	first, sent := w.proposal(req, seen), time.Now()
	entry, swapped, err := e.store.Swap(e.storeContext(sent), req.Name, seen.Value, first.Value, first.TTL)
	w.StoreTime += time.Since(sent)
	switch {
	case err == nil && !swapped && req.lock:
		return Result{}, w.read(req) // for the store's clock
	case err == nil && !swapped, errors.Is(err, store.ErrNotApplied):
		return Result{}, see(entry, err)
	}
	claim := &Claim{work: w, room: room, first: first, prior: seen, sent: sent, last: first.Value}
	claim.lock, claim.transactional = req.lock, req.Transactional
	if req.lock {
		claim.sent = w.readAt // its fencing number is that old
	}
	if err != nil {
		claim.vacancy().retryInBackground(err)
		return Result{}, see(entry, err)
	}
	room.nextPoll, room.pause = time.Time{}, 0
	room.publish(&claim.first)
	claim.hold()
	return Result{Verdict: Won, Claim: claim}, nil
}

func (w *Work) read(req *Request) *sight {
	w.readAt = time.Now()
	entry, err := w.engine.store.Get(w.engine.storeContext(w.readAt), req.Name)
	w.StoreTime += time.Since(w.readAt)
	return see(entry, err)
}

// awaitPoll sleeps until the room's next poll, unless waiting is over first.
func (w *Work) awaitPoll(room *room) (result Result, over bool) {
	now := time.Now()
	if !now.Before(w.terms.WaitUntil) {
		return Result{Verdict: Running}, true
	}
	if !room.nextPoll.After(now) {
		room.pause = min(max(firstPoll, 2*room.pause), lastPoll)
		room.nextPoll = now.Add(room.pause)
	}
	if !w.sleep(min(room.nextPoll.Sub(now), w.terms.WaitUntil.Sub(now))) {
		return Result{Verdict: CallerLeft, Err: w.caller.Err()}, true
	}
	return Result{Verdict: Running}, room.nextPoll.After(w.terms.WaitUntil)
}

// sleep reports false if the caller leaves first.
func (w *Work) sleep(d time.Duration) bool {
	start := time.Now()
	defer func() { w.Waited += time.Since(start) }()
	select {
	case <-time.After(d):
		return true
	case <-w.caller.Done():
		return false
	}
}
