# frozen_string_literal: true

require "test/unit"
require "rbconfig/sizeof"
require "tmpdir"

class TestFiberStackGuard < Test::Unit::TestCase
  def test_reused_and_fresh_stacks_are_guarded
    assert_separately([], <<~RUBY, timeout: 60)
      nested = Array.new(100_000).inject([]) { |inner, _| [inner] }
      overflow = -> { Fiber.new { assert_raise(SystemStackError) { nested.hash } }.resume }
      overflow.call
      parked = Array.new(200) { Fiber.new { Fiber.yield }.tap(&:resume) }
      overflow.call
      parked.each(&:resume)
      overflow.call
    RUBY
  end

  def test_guards_take_no_mappings
    omit "needs MADV_GUARD_INSTALL, of Linux 6.13" unless guard_regions?
    assert_separately([], <<~RUBY)
      before = File.readlines("/proc/self/maps").size
      fibers = Array.new(2000) { Fiber.new { Fiber.yield }.tap(&:resume) }
      assert_operator File.readlines("/proc/self/maps").size - before, :<, fibers.size / 4
    RUBY
  end

  def test_stacks_are_guarded_where_madvise_only_claims_success
    omit "needs Linux" unless RUBY_PLATFORM.include?("linux")
    omit "a sanitizer must be loaded first" if RbConfig::CONFIG.values_at("CC", "CFLAGS", "configure_args").join.include?("sanitize=")
    Dir.mktmpdir do |dir|
      File.write("#{dir}/idle.c", "int madvise(void *start, unsigned long size, int advice) { return 0; }\n")
      omit "needs a C compiler" unless system("#{RbConfig::CONFIG["CC"]} -shared -fPIC -o idle.so idle.c", chdir: dir, err: File::NULL)
      preload = "#{dir}/idle.so #{ENV.fetch("LD_PRELOAD", nil)}"
      assert_separately([{ "LD_PRELOAD" => preload }], <<~RUBY)
        fibers = Array.new(500) { Fiber.new { Fiber.yield }.tap(&:resume) }
        assert_operator File.readlines("/proc/self/maps").grep(/ ---p /).size, :>=, fibers.size
      RUBY
    end
  end

  private

  # The kernel's version does not tell: a seccomp profile may refuse the advice, and qemu-user ignores it.
  def guard_regions?
    return false unless RUBY_PLATFORM.include?("linux") && RbConfig::SIZEOF["void*"] == 8

    Dir.mktmpdir do |dir|
      File.write("#{dir}/probe.c", <<~C)
        #include <errno.h>
        #include <sys/mman.h>
        #include <unistd.h>
        int main(void) {
            char *page = mmap(0, 1, PROT_READ, MAP_PRIVATE | MAP_ANON, -1, 0);
            return !(madvise(page, 1, 102) == 0 && access(page, F_OK) < 0 && errno == EFAULT);
        }
      C
      system("#{RbConfig::CONFIG["CC"]} -o probe probe.c && ./probe", chdir: dir, err: File::NULL)
    end
  end
end
