// A list of things that carry their own links, so that joining and leaving it allocate nothing.
#pragma once

#include <cstddef>
#include <utility>

namespace coterie {

template <class T>
class List {
 public:
  // The base of T. A thing is in at most one list.
  struct Link {
    T *previous = nullptr, *next = nullptr;
    List* list = nullptr;
  };

  List() = default;
  List(const List&) = delete;

  bool empty() const { return !first_; }
  std::size_t size() const { return size_; }
  T* front() const { return first_; }
  T* back() const { return last_; }

  // Puts `thing` behind `previous`, or first if that is null.
  void insert_after(T* previous, T& thing) {
    T*& slot = previous ? previous->next : first_;
    thing.list = this, thing.previous = previous, thing.next = slot;
    (slot ? slot->previous : last_) = &thing;
    slot = &thing;
    ++size_;
  }
  void push_back(T& thing) { insert_after(last_, thing); }
  void push_front(T& thing) { insert_after(nullptr, thing); }
  void erase(T& thing) {
    (thing.previous ? thing.previous->next : first_) = thing.next;
    (thing.next ? thing.next->previous : last_) = thing.previous;
    thing.list = nullptr;
    --size_;
  }
  // `visit` may erase the thing that it is given.
  template <class Visit>
  void for_each(Visit visit) const {
    for (T* next = first_; next;) visit(*std::exchange(next, next->next));
  }

 private:
  T *first_ = nullptr, *last_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace coterie
