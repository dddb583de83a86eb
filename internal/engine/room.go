package engine

import (
	"sync"
	"time"
)

// rooms holds a room for each name that a call in this process cares about.
type rooms [32]shard

type shard struct {
	mu    sync.Mutex // also guards the shard's rooms
	rooms map[string]*room
}

// room gathers one name's calls. Only the one whose turn it is talks to the
// store; the others wait in line and learn what it sees.
type room struct {
	shard   *shard
	name    string
	members int
	turn    chan struct{} // holds a token while nobody has the turn
	changed chan struct{} // closed at the next news
	latest  *sight
	pending *pendingWrite

	// These belong to whoever has the turn. A new holder keeps the schedule.
	nextPoll time.Time
	pause    time.Duration
}

// enter joins name's room, and takes the turn if it is free.
func (rs *rooms) enter(name string) (r *room, hasTurn bool) {
	s := &rs[int(name[max(0, len(name)-2)])%len(rs)] // a name ends in a hash
	s.mu.Lock()
	defer s.mu.Unlock()
	if r = s.rooms[name]; r == nil {
		if s.rooms == nil {
			s.rooms = map[string]*room{}
		}
		r = &room{shard: s, name: name, members: 1}
		s.rooms[name] = r
		return r, true
	}
	r.members++
	select {
	case <-r.line():
		return r, true
	default:
		return r, false
	}
}

// line makes the channel only once a room has company.
func (r *room) line() chan struct{} {
	if r.turn == nil {
		r.turn = make(chan struct{}, 1)
	}
	return r.turn
}

func (r *room) leave(hasTurn bool) {
	r.shard.mu.Lock()
	defer r.shard.mu.Unlock()
	r.members--
	if r.members == 0 {
		delete(r.shard.rooms, r.name)
	} else if hasTurn {
		r.line() <- struct{}{}
	}
}

// publish shares a sight. That one request is still running is no news, which
// spares a long line from waking at each poll and each handover of a lock.
func (r *room) publish(s *sight) {
	r.shard.mu.Lock()
	defer r.shard.mu.Unlock()
	same := r.latest != nil && r.latest.running() && s.running() && r.latest.record.Fingerprint == s.record.Fingerprint
	r.latest = s
	if !same && r.changed != nil {
		close(r.changed)
		r.changed = nil
	}
}

// watch returns the latest sight, if any, and a channel that closes at the next news.
func (r *room) watch() (*sight, <-chan struct{}) {
	r.shard.mu.Lock()
	defer r.shard.mu.Unlock()
	if r.changed == nil {
		r.changed = make(chan struct{})
	}
	return r.latest, r.changed
}

func (r *room) hasCompany() bool {
	r.shard.mu.Lock()
	defer r.shard.mu.Unlock()
	return r.members > 1
}

func (r *room) state() (latest *sight, pending *pendingWrite) {
	r.shard.mu.Lock()
	defer r.shard.mu.Unlock()
	return r.latest, r.pending
}

// hold keeps name's room open for w until the returned function is called.
// Whoever has the turn meanwhile must land w first.
func (rs *rooms) hold(name string, w *pendingWrite) (release func()) {
	r, hasTurn := rs.enter(name)
	r.shard.mu.Lock()
	defer r.shard.mu.Unlock()
	r.pending = w
	if hasTurn {
		r.line() <- struct{}{}
	}
	return func() {
		r.shard.mu.Lock()
		if r.pending == w {
			r.pending = nil
		}
		r.shard.mu.Unlock()
		r.leave(false)
	}
}
