# frozen_string_literal: true

# Other Ruby threads, on the same queue, locks and descriptors as the fibers.
class Stress
  errands ask_thread: 100, thread_computes: 20, thread_writes: 50, thread_queues: 20, thread_locks: 20, join_thread: 5
  attacks thread_cancels: 20

  private

  def ask_thread = check(on_thread { :answer }.pop == :answer, "a thread's answer was lost")
  def thread_computes = on_thread { compute }.pop
  def thread_queues = on_thread { toss ? push(moment) : pop(moment) }.pop
  def thread_locks = on_thread { toss ? lock : signal }.pop
  def thread_cancels = on_thread { cancel }.pop

  def thread_writes
    on_thread do
      size = pick(@nonblocking).last.write_nonblock("x" * @random.rand(1..9000), exception: false)
      book :written, size unless size == :wait_writable
    end.pop
  end

  def join_thread = check(Thread.new { nap && :value }.value == :value, "a thread's value was lost")
end
